# Is included while installing, so that a plain build never has to run what it made.

# Installs what `program --generate kind name` prints: a man page or a shell's completion.
function(install_generated kind name program destination)
  get_filename_component(prefix "${CMAKE_INSTALL_PREFIX}/" ABSOLUTE)
  get_filename_component(path "${destination}" ABSOLUTE BASE_DIR "${prefix}")
  if(EXISTS /etc/debian_version) # its zsh looks in site-functions only under /usr/local
    string(REGEX REPLACE "^/usr/share/zsh/site-functions" "/usr/share/zsh/vendor-completions"
           path "${path}")
  endif()
  execute_process(COMMAND "${program}" --generate ${kind} ${name}
                  OUTPUT_VARIABLE text RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "Cannot make ${path}: `${program} --generate ${kind}` failed")
  endif()
  message(STATUS "Installing: $ENV{DESTDIR}${path}")
  file(WRITE "$ENV{DESTDIR}${path}" "${text}")
  set(CMAKE_INSTALL_MANIFEST_FILES ${CMAKE_INSTALL_MANIFEST_FILES} "${path}" PARENT_SCOPE)
endfunction()
