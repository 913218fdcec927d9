/* Endpoint, region and credentials, from the variables and files that the AWS tools use. No message
 * quotes a value that could be or hold a secret. */
#include "s3.h"

#include "store/json.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#define LETTERS "abcdefghijklmnopqrstuvwxyz0123456789"
#define CAPITALS "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define LARGEST_TEXT RS_MIB
#define EARLY_SECONDS 300 /* credentials are renewed so long before they expire */

/* Values by "section/key", and those of a nested block by "section/block/key". */
typedef struct ini {
    rs_map by_name;
    rs_names values;
    rs_arena *arena;
} ini;

typedef struct profile {
    const char *name;
    const char *section; /* its name in the config file */
    ini config;
    ini credentials;
} profile;

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *either(const char *first, const char *second) {
    return first ? first : second;
}

static void read_stream(rs_text *out, FILE *stream) {
    char bytes[4096];
    size_t size = sizeof bytes;
    while (size == sizeof bytes && out->size < LARGEST_TEXT) {
        size = fread(bytes, 1, sizeof bytes, stream);
        rs_text_append(out, bytes, size);
    }
}

/* ---- The files. ---- */

static char *trim(char *text) {
    size_t length = strlen(text);
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        text[--length] = '\0';
    return text + strspn(text, " \t");
}

static rs_status ini_put(ini *file, const char *name, const char *value, rs_error *err) {
    RS_TRY(rs_map_put(&file->by_name, name, file->values.count, file->arena, err));
    RS_PUSH(file->values, value, file->arena, err);
    return RS_OK;
}

/* Gives `[profile "a b"]`, which `aws configure` writes, the name of `[profile a b]`. */
static char *unquote(char *section) {
    char *open = strpbrk(section, "\"'");
    size_t length = open ? strlen(open) : 0;
    if (length >= 2 && open > section && open[-1] == ' ' && open[length - 1] == open[0]) {
        memmove(open, open + 1, length - 2);
        open[length - 2] = '\0';
    }
    return section;
}

/* As in Python's configparser, a key ends at = or :, and its case does not count. */
static rs_status ini_parse(ini *file, char *text, rs_error *err) {
    const char *section = "";
    const char *block = NULL;
    size_t block_indent = 0;
    for (char *line; (line = strsep(&text, "\n"));) {
        size_t indent = strspn(line, " \t");
        line = trim(line);
        char *sign = strpbrk(line, "=:");
        if (line[0] == '[' && strchr(line, ']')) {
            *strchr(line, ']') = '\0';
            section = unquote(trim(line + 1));
            block = NULL;
            RS_TRY(ini_put(file, section, "", err));
        } else if (sign && line[0] != '#' && line[0] != ';') {
            const char *name;
            const char *value = trim(sign + 1);
            bool is_nested = block && indent > block_indent;
            *sign = '\0';
            for (char *at = line; *at; at++)
                *at = (char)tolower((unsigned char)*at);
            RS_TRY(rs_arena_printf(&name, file->arena, err, "%s/%s", is_nested ? block : section,
                                   trim(line)));
            if (!is_nested) {
                block = *value ? NULL : name;
                block_indent = indent;
            }
            if (*value)
                RS_TRY(ini_put(file, name, value, err));
        }
    }
    return RS_OK;
}

static rs_status ini_read(ini *out, const char *path, rs_arena *arena, rs_error *err) {
    rs_text text = {.arena = arena};
    *out = (ini){.arena = arena};
    if (rs_starts_with(path, "~/") && variable("HOME"))
        RS_TRY(rs_arena_printf(&path, arena, err, "%s%s", variable("HOME"), path + 1));
    FILE *stream = fopen(path, "re");
    if (!stream && (errno == ENOENT || errno == ENOTDIR))
        return RS_OK;
    if (!stream)
        return rs_fail(err, RS_EIO, "cannot read %s: %s", path, strerror(errno));
    read_stream(&text, stream);
    fclose(stream);
    RS_TRY(rs_text_check(&text, err));
    return ini_parse(out, text.bytes, err);
}

static const char *ini_get(const ini *file, const char *section, const char *key) {
    char name[1024];
    snprintf(name, sizeof name, "%s/%s", section, key);
    size_t index = rs_map_get(&file->by_name, name);
    return index == RS_NONE ? NULL : file->values.items[index];
}

static const char *setting(const profile *p, const char *key) {
    return either(ini_get(&p->credentials, p->name, key), ini_get(&p->config, p->section, key));
}

static rs_status read_profile(profile *p, rs_arena *arena, rs_error *err) {
    const char *config = either(variable("AWS_CONFIG_FILE"), "~/.aws/config");
    const char *credentials = either(variable("AWS_SHARED_CREDENTIALS_FILE"), "~/.aws/credentials");
    p->name = either(variable("AWS_PROFILE"), either(variable("AWS_DEFAULT_PROFILE"), "default"));
    RS_TRY(ini_read(&p->config, config, arena, err));
    RS_TRY(ini_read(&p->credentials, credentials, arena, err));
    RS_TRY(rs_arena_printf(&p->section, arena, err, "profile %s", p->name));
    if (rs_map_get(&p->config.by_name, p->section) != RS_NONE)
        return RS_OK;
    if (rs_same(p->name, "default"))
        p->section = p->name;
    else if (rs_map_get(&p->credentials.by_name, p->name) == RS_NONE)
        return rs_fail(err, RS_EUSAGE, "the AWS profile \"%s\" is neither in %s nor in %s", p->name,
                       config, credentials);
    return RS_OK;
}

/* ---- Settings. ---- */

/* A line break would let a value add headers to a request. */
static rs_status check_credentials(const rs_s3_credentials *c, const char *origin, rs_error *err) {
    if (!c->key || !c->secret)
        return rs_fail(err, RS_EUSAGE, "%s must give both an access key and its secret", origin);
    if (strpbrk(c->key, "\r\n") || (c->token && strpbrk(c->token, "\r\n")))
        return rs_fail(err, RS_EUSAGE, "%s gives credentials with a line break", origin);
    return RS_OK;
}

static rs_s3_credentials keys_in(const ini *file, const char *section) {
    return (rs_s3_credentials){.key = ini_get(file, section, "aws_access_key_id"),
                               .secret = ini_get(file, section, "aws_secret_access_key"),
                               .token = ini_get(file, section, "aws_session_token")};
}

/* In the order in which the AWS tools look, so that we never act as another identity than they. */
static rs_status choose_credentials(rs_s3_settings *out, const profile *p, rs_error *err) {
    static const char *const unsupported[] = {"role_arn", "sso_session", "sso_start_url"};
    rs_s3_credentials *c = &out->credentials;
    *c = (rs_s3_credentials){.key = variable("AWS_ACCESS_KEY_ID"),
                             .secret = variable("AWS_SECRET_ACCESS_KEY"),
                             .token = variable("AWS_SESSION_TOKEN")};
    out->origin = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
    if (c->key || c->secret)
        return check_credentials(c, out->origin, err);
    for (size_t i = 0; i < RS_COUNT(unsupported); i++)
        if (setting(p, unsupported[i]))
            return rs_fail(err, RS_EUNSUPPORTED,
                           "the AWS profile \"%s\" has %s, which reshard does not use; choose a "
                           "second profile that has: credential_process = aws configure "
                           "export-credentials --profile %s",
                           p->name, unsupported[i], p->name);
    RS_TRY(rs_arena_printf(&out->origin, p->config.arena, err, "the AWS profile \"%s\"", p->name));
    *c = keys_in(&p->credentials, p->name);
    out->process = c->key ? NULL : setting(p, "credential_process");
    if (!c->key && !out->process)
        *c = keys_in(&p->config, p->section);
    return c->key ? check_credentials(c, out->origin, err) : RS_OK;
}

static rs_status choose_endpoint(rs_s3_settings *out, const profile *p, rs_arena *arena,
                                 rs_error *err) {
    const char *url = either(variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL"));
    const char *services = setting(p, "services");
    if (!url && services) {
        RS_TRY(rs_arena_printf(&services, arena, err, "services %s", services));
        url = ini_get(&p->config, services, "s3/endpoint_url");
    }
    url = either(url, setting(p, "endpoint_url"));
    if (!url)
        return RS_OK;
    if ((!rs_starts_with(url, "http://") && !rs_starts_with(url, "https://")) ||
        strpbrk(url, "@?# "))
        return rs_fail(err, RS_EUSAGE,
                       "the S3 endpoint (AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL or the profile's "
                       "endpoint_url) must be like https://host:port, without a user or a query");
    return rs_path_trim(&out->endpoint, url, arena, err);
}

static rs_status parse_count(long *out, const char *name, const char *text, rs_error *err) {
    char *end;
    *out = strtol(text, &end, 10);
    if (*end || *out < 1 || *out > 86400)
        return rs_fail(err, RS_EUSAGE, "%s must be a whole number from 1 to 86400", name);
    return RS_OK;
}

rs_status rs_s3_read_settings(rs_s3_settings *out, rs_arena *arena, rs_error *err) {
    profile p;
    RS_TRY(read_profile(&p, arena, err));
    const char *region = either(variable("AWS_REGION"), variable("AWS_DEFAULT_REGION"));
    const char *attempts = either(variable("AWS_MAX_ATTEMPTS"), setting(&p, "max_attempts"));
    *out = (rs_s3_settings){
        .region = either(region, either(setting(&p, "region"), "us-east-1")),
        .ca_bundle = either(variable("AWS_CA_BUNDLE"), setting(&p, "ca_bundle")),
        .style = setting(&p, "s3/addressing_style"),
    };
    if (out->region[strspn(out->region, LETTERS CAPITALS "-_")] != '\0')
        return rs_fail(err, RS_EUSAGE, "\"%s\" is no region; set AWS_REGION to one like us-east-1",
                       out->region);
    RS_TRY(parse_count(&out->attempts, "AWS_MAX_ATTEMPTS", either(attempts, "10"), err));
    RS_TRY(parse_count(&out->timeout, "RESHARD_S3_TIMEOUT",
                       either(variable("RESHARD_S3_TIMEOUT"), "30"), err));
    RS_TRY(choose_endpoint(out, &p, arena, err));
    RS_TRY(choose_credentials(out, &p, err));
    /* The caller may change the environment later. */
    const char **texts[] = {&out->region, &out->ca_bundle, &out->credentials.key,
                            &out->credentials.secret, &out->credentials.token};
    for (size_t i = 0; i < RS_COUNT(texts); i++)
        if (*texts[i])
            RS_TRY(rs_arena_printf(texts[i], arena, err, "%s", *texts[i]));
    return RS_OK;
}

/* ---- The credential process. ---- */

/* What it last gave. One command makes several disks, and the process may ask its user for a code.
 */
static struct {
    pthread_mutex_t lock;
    rs_arena arena;
    const char *command;
    rs_s3_credentials credentials;
    time_t renewal; /* 0 if they never expire */
} obtained = {.lock = PTHREAD_MUTEX_INITIALIZER};

time_t rs_s3_parse_time(const char *text) {
    struct tm parts = {0};
    struct tm zone = {0};
    const char *rest = strptime(text, "%Y-%m-%dT%H:%M:%S", &parts);
    if (!rest)
        return 0;
    strptime(rest + strspn(rest, ".0123456789"), "%z", &zone);
    return timegm(&parts) - zone.tm_gmtoff;
}

static rs_status run_process(const char *command, rs_error *err) {
    rs_arena *arena = &obtained.arena;
    rs_text output = {.arena = arena};
    json_object *answer;
    int64_t version;
    obtained.command = NULL;
    rs_arena_free(arena);
    FILE *stream = popen(command, "re"); /* NOLINT(cert-env33-c): it is the user's command */
    if (!stream)
        return rs_fail(err, RS_EIO, "cannot run the credential_process: %s", strerror(errno));
    read_stream(&output, stream);
    if (pclose(stream) > 0)
        return rs_fail(err, RS_EIO, "the AWS profile's credential_process failed");
    if (rs_json_parse(&answer, rs_text_string(&output), output.size, arena, err) != RS_OK ||
        !rs_json_integer(&version, rs_json_get(answer, "Version")) || version != 1)
        return rs_fail(err, RS_EUSAGE,
                       "the AWS profile's credential_process must print JSON with \"Version\": 1");
    obtained.credentials =
        (rs_s3_credentials){.key = rs_json_string(rs_json_get(answer, "AccessKeyId")),
                            .secret = rs_json_string(rs_json_get(answer, "SecretAccessKey")),
                            .token = rs_json_string(rs_json_get(answer, "SessionToken"))};
    RS_TRY(check_credentials(&obtained.credentials, "the credential_process", err));
    time_t expiry = rs_s3_parse_time(either(rs_json_string(rs_json_get(answer, "Expiration")), ""));
    time_t half_life = (expiry - time(NULL)) / 2;
    obtained.renewal =
        expiry ? expiry - (half_life < EARLY_SECONDS ? half_life : EARLY_SECONDS) : 0;
    return rs_arena_printf(&obtained.command, arena, err, "%s", command);
}

static rs_status copy_obtained(rs_s3_credentials *out, const char *command, const char *refused,
                               rs_arena *arena, rs_error *err) {
    const rs_s3_credentials *c = &obtained.credentials;
    if (!rs_same(obtained.command, command) || rs_same(c->key, refused) ||
        (obtained.renewal != 0 && time(NULL) >= obtained.renewal))
        RS_TRY(run_process(command, err));
    *out = (rs_s3_credentials){0};
    RS_TRY(rs_arena_printf(&out->key, arena, err, "%s", c->key));
    RS_TRY(rs_arena_printf(&out->secret, arena, err, "%s", c->secret));
    return c->token && *c->token ? rs_arena_printf(&out->token, arena, err, "%s", c->token) : RS_OK;
}

rs_status rs_s3_current_credentials(rs_s3_credentials *out, const rs_s3_settings *settings,
                                    const char *refused, rs_arena *arena, rs_error *err) {
    *out = settings->credentials;
    if (!settings->process)
        return RS_OK;
    pthread_mutex_lock(&obtained.lock);
    rs_status status = copy_obtained(out, settings->process, refused, arena, err);
    pthread_mutex_unlock(&obtained.lock);
    return status;
}

/* ---- URLs. libcurl signs them as they are given, so they must be canonical already. ---- */

static void encode(rs_text *out, const char *text, const char *kept) {
    for (; *text; text++) {
        if (strchr(LETTERS CAPITALS "-_.~", *text) || strchr(kept, *text))
            rs_text_append(out, text, 1);
        else
            rs_text_printf(out, "%%%02X", (unsigned char)*text);
    }
}

void rs_s3_add_parameter(rs_text *query, const char *name, const char *value) {
    rs_text_printf(query, "%s%s=", query->size > 0 ? "&" : "", name);
    encode(query, value, "");
}

const char *rs_s3_key(const char *path) {
    const char *bucket = path + strlen(RS_BUCKET_SCHEME);
    const char *slash = strchr(bucket, '/');
    return slash ? slash + 1 : bucket + strlen(bucket);
}

rs_status rs_s3_url(rs_text *url, const rs_s3_settings *settings, const char *path, rs_error *err) {
    const char *bucket = path + strlen(RS_BUCKET_SCHEME);
    const char *endpoint = settings->endpoint;
    int length = (int)strcspn(bucket, "/");
    if (!isalnum((unsigned char)*bucket) || (int)strspn(bucket, LETTERS CAPITALS ".-_") != length)
        return rs_fail(err, RS_EUSAGE, "%s names no bucket; write s3://BUCKET/KEY", path);
    /* A name with dots would not match the server's certificate. */
    bool is_in_host =
        (int)strspn(bucket, LETTERS "-") == length &&
        (endpoint ? rs_same(settings->style, "virtual") : !rs_same(settings->style, "path"));
    const char *host = endpoint ? strstr(endpoint, "//") + 2 : NULL;
    rs_text_printf(url, "%.*s", endpoint ? (int)(host - endpoint) : 8,
                   either(endpoint, "https://"));
    if (is_in_host)
        rs_text_printf(url, "%.*s.", length, bucket);
    if (endpoint)
        rs_text_printf(url, "%s/", host);
    else
        rs_text_printf(url, "s3.%s.amazonaws.com%s/", settings->region,
                       rs_starts_with(settings->region, "cn-") ? ".cn" : "");
    if (!is_in_host)
        rs_text_printf(url, "%.*s%s", length, bucket, *rs_s3_key(path) ? "/" : "");
    encode(url, rs_s3_key(path), "/");
    return rs_text_check(url, err);
}
