/* URLs, paths and times, as strings. No request is made. */
#include "formats/store/s3.h"
#include "support/scratch.h"

static const char *url_of(scratch *s, rs_s3_settings settings, const char *path) {
    rs_text url = {.arena = &s->arena};
    assert_ok(rs_s3_url(&url, &settings, path, &s->err), &s->err);
    return url.bytes;
}

static void test_amazons_endpoint_has_the_bucket_in_its_host(void **state) {
    rs_s3_settings amazon = {.region = "eu-west-1"};
    assert_string_equal(url_of(*state, amazon, "s3://my-runs/a/b"),
                        "https://my-runs.s3.eu-west-1.amazonaws.com/a/b");
    assert_string_equal(url_of(*state, amazon, "s3://my-runs/"),
                        "https://my-runs.s3.eu-west-1.amazonaws.com/");
    assert_string_equal(url_of(*state, amazon, "s3://my.runs/a"),
                        "https://s3.eu-west-1.amazonaws.com/my.runs/a");
    amazon = (rs_s3_settings){.region = "cn-north-1", .style = "path"};
    assert_string_equal(url_of(*state, amazon, "s3://runs/a"),
                        "https://s3.cn-north-1.amazonaws.com.cn/runs/a");
}

static void test_another_endpoint_has_it_in_the_path(void **state) {
    rs_s3_settings own = {.endpoint = "http://store.test:9000"};
    assert_string_equal(url_of(*state, own, "s3://runs"), "http://store.test:9000/runs");
    assert_string_equal(url_of(*state, own, "s3://runs/a b+c=d%e/\xc3\xa9~?#"),
                        "http://store.test:9000/runs/a%20b%2Bc%3Dd%25e/%C3%A9~%3F%23");
    own.style = "virtual";
    assert_string_equal(url_of(*state, own, "s3://runs/a"), "http://runs.store.test:9000/a");
}

static void test_dots_do_not_lead_out_of_the_bucket(void **state) {
    scratch *s = *state;
    const char *cases[][2] = {{"s3://b/a/./c/../d/", "s3://b/a/d"},
                              {"s3://b/../../c", "s3://b/c"},
                              {"s3://b/.", "s3://b"},
                              {"s3://b/a//..c/.d", "s3://b/a//..c/.d"}};
    for (size_t i = 0; i < RS_COUNT(cases); i++) {
        const char *path;
        assert_ok(rs_bucket_path_normalise(&path, cases[i][0], &s->arena, &s->err), &s->err);
        assert_string_equal(path, cases[i][1]);
    }
}

static void test_times_may_have_fractions_and_zones(void **state) {
    (void)state;
    assert_int_equal(rs_s3_parse_time("2001-09-09T01:46:40Z"), 1000000000);
    assert_int_equal(rs_s3_parse_time("2001-09-09T03:46:40.250+02:00"), 1000000000);
    assert_int_equal(rs_s3_parse_time("soon"), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_amazons_endpoint_has_the_bucket_in_its_host),
        scratch_test(test_another_endpoint_has_it_in_the_path),
        scratch_test(test_dots_do_not_lead_out_of_the_bucket),
        scratch_test(test_times_may_have_fractions_and_zones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
