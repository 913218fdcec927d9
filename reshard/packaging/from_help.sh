#!/usr/bin/env bash
# from_help.sh man|bash|zsh NAME PROGRAM: prints a man page or shell completion for NAME. It reads
# PROGRAM's --help, which is made from the option tables, so the three never disagree.
set -euo pipefail

kind=$1
name=$2
program=$3
function_name=_${name//-/_}

# Under a launcher, the programs would wait for their other ranks.
unset "${!SLURM_@}" "${!PMI@}" "${!OMPI_@}"

COMMAND='^  ([a-z]+) +[A-Z][A-Z. ]* ([A-Z][a-z].*)$'
OPTION='^  --(\[no-\])?([a-z0-9-]+)( ([^ ]+))?( +(.*))?$'
CONTINUATION='^     +([^ ].*)$'

# Prints "command summary" for each.
commands() {
    local line
    while IFS= read -r line; do
        [[ ! $line =~ $COMMAND ]] || echo "${BASH_REMATCH[1]} ${BASH_REMATCH[2]}"
    done <<<"$overview"
}

# help_of [COMMAND]: prints its help, with each option on one line.
help_of() {
    local line text
    text=$("$program" "$@" --help)
    while IFS= read -r line; do
        if [[ $line =~ $CONTINUATION ]]; then
            printf '  %s' "${BASH_REMATCH[1]}"
        else
            printf '\n%s' "$line"
        fi
    done <<<"$text"
    echo
}

# options [COMMAND]: prints "flag;choices;help" for each. The choices are - for a switch, and
# empty for a path or a number.
options() {
    local line negation flag value help choices
    while IFS= read -r line; do
        [[ $line =~ $OPTION ]] || continue
        negation=${BASH_REMATCH[1]} flag=${BASH_REMATCH[2]}
        value=${BASH_REMATCH[4]} help=${BASH_REMATCH[6]}
        if [[ -z $value ]]; then
            choices=-
        elif [[ $value == *'|'* ]]; then
            choices=${value//|/ }
        elif [[ $help =~ one\ of\ ([a-z0-9,\ -]+) ]]; then
            choices=${BASH_REMATCH[1]//,/}
        else
            choices=
        fi
        echo "--$flag;$choices;$help"
        [[ -z $negation ]] || echo "--no-$flag;-;the opposite of --$flag"
    done < <(help_of "$@")
}

# ---- The man page. ----

roff() {
    local line
    while IFS= read -r line; do
        if [[ $line =~ $OPTION ]]; then
            printf '.TP\n\\fB--%s%s\\fR \\fI%s\\fR\n\\&%s\n' "${BASH_REMATCH[@]:1:2}" \
                "${BASH_REMATCH[4]}" "${BASH_REMATCH[6]}"
        elif [[ $line =~ ^[A-Z][A-Za-z\ ]*:$ ]]; then
            printf '.SS %s\n' "${line%:}"
        elif [[ $line == ' '* ]]; then
            printf '.nf\n%s\n.fi\n' "$line"
        elif [[ -z $line ]]; then
            echo .PP
        else
            printf '\\&%s\n' "$line"
        fi
    done < <(help_of "$@" | sed 's/\\/\\e/g') | sed "s/-/\\\\-/g; s/'/\\\\(aq/g"
}

print_man() {
    local command version
    version=$("$program" --version)
    printf '.TH %s 1 "" "%s"\n' "${name^^}" "${version%%$'\n'*}"
    printf '.SH NAME\n%s \\- a program for sharded training checkpoints\n' "$name"
    echo .SH DESCRIPTION
    roff
    for command in $(commands | cut -d' ' -f1); do
        printf '.SH "%s %s"\n' "${name^^}" "${command^^}"
        roff "$command"
    done
    printf '.SH "SEE ALSO"\nThe manual, in share/doc/reshard.\n'
}

# ---- Completion. Each prints a `case` with a branch for each command, or one for any word. ----

branches() {
    local command
    for command in $(commands | cut -d' ' -f1); do
        printf '    %s)\n' "$command"
        "$1" "$command"
        echo '        ;;'
    done
    [[ -n $(commands) ]] || printf '    *)\n%s\n        ;;\n' "$("$1")"
}

bash_branch() {
    local flag choices flags=()
    echo "        case \$3 in"
    while IFS=';' read -r flag choices _; do
        flags+=("$flag")
        [[ $choices == - ]] || echo "        $flag) words='$choices' ;;"
    done < <(options "$@")
    echo "        *) [[ \$2 != -* ]] || words='${flags[*]}' ;;"
    echo '        esac'
}

print_bash() {
    cat <<END
$function_name() {
    local words=
    ((COMP_CWORD > 1)) || words='$(commands | cut -d' ' -f1 | xargs)'
    [[ \$words ]] || case \${COMP_WORDS[1]} in
$(branches bash_branch)
    esac
    mapfile -t COMPREPLY < <(compgen -W "\$words" -- "\$2")
}
complete -o default -F $function_name $name
END
}

zsh_branch() {
    local flag choices help action
    echo "        _arguments \\"
    while IFS=';' read -r flag choices help; do
        help=${help#\[*\]  }
        case $choices in
        -) action= ;;
        '') action=:value:_files ;;
        *) action=":value:($choices)" ;;
        esac
        printf '            %q \\\n' "*${flag}[${help//[][]/}]$action"
    done < <(options "$@")
    echo "            '*:path:_files'"
}

print_zsh() {
    local command summary
    echo "#compdef $name"
    if [[ -n $(commands) ]]; then
        printf '((CURRENT > 2)) || { _values command'
        commands | while read -r command summary; do printf ' %q' "${command}[$summary]"; done
        echo '; return; }'
    fi
    printf "case \$words[2] in\n%s\nesac\n" "$(branches zsh_branch)"
}

overview=$("$program" --help)
"print_$kind"
