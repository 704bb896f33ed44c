/*
 * The table of the fields that Weft reads, and the filter that applies it. The linker sends the
 * decoders' every look-up through this file, so one that the table lacks fails a test even if no
 * object here has that field.
 */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/json_fields.h"
#include "lib/base/text.h"
#include "lib/kube/decode/decode.h"
#include "lib/kube/objects/fields.h"

#include <cmocka.h>

#define TEXT_SIZE 2048

/* Between them, these have every object of which the table keeps only a part. */
#define METADATA                                                                       \
	"'metadata':{'name':'a','namespace':'n','annotations':{},'ownerReferences':[{" \
	"'kind':'Node','name':'b','controller':true}]}"

static const char *const samples[KUBE_KIND_COUNT] = {
	[KUBE_NODE] = "'spec':{'taints':[{}]},'status':{'nodeInfo':{}}",
	[KUBE_POD] = "'spec':{'containers':[{}],'initContainers':[{'restartPolicy':'Always'}]},"
		     "'status':{}",
	[KUBE_SERVICE] = "'spec':{'type':'LoadBalancer','sessionAffinity':'ClientIP'},"
			 "'status':{'loadBalancer':{}}",
	[KUBE_SLICE] = "'addressType':'IPv4','endpoints':[{'addresses':['10.0.0.1']}]",
};

static const cJSON *traced;
static const char *traced_fields;
static char unlisted[TEXT_SIZE];
static unsigned int lookups;

static char *with_double_quotes(char out[TEXT_SIZE], const char *text)
{
	snprintf(out, TEXT_SIZE, "%s", text);
	for (char *quote = out; (quote = strchr(quote, '\''));)
		*quote = '"';
	return out;
}

/* The choice that applies to the members of `target`. NULL if all or none of them are kept. */
static const char *fields_at(const cJSON *json, const char *fields, const cJSON *target)
{
	const cJSON *child;

	if (json == target || !fields)
		return fields;
	cJSON_ArrayForEach(child, json) {
		const char *members = child->string ? NULL : fields;

		if (child->string)
			json_fields_find(fields, child->string, strlen(child->string), &members);
		members = fields_at(child, members, target);
		if (members)
			return members;
	}
	return NULL;
}

static void trace(const cJSON *json, const char *path, const char *separators)
{
	const char *fields = traced ? fields_at(traced, traced_fields, json) : NULL;

	lookups++;
	for (const char *key = path; fields && *key;) {
		size_t length = strcspn(key, separators);

		if (!json_fields_find(fields, key, length, &fields)) {
			text_append(unlisted, sizeof(unlisted), " %s", path);
			return;
		}
		key += length + !!key[length];
	}
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#define WRAP(type, name, separators, parameters, arguments) \
	type __real_##name parameters;                      \
	type __wrap_##name parameters                       \
	{                                                   \
		trace(json, path, separators);              \
		return __real_##name arguments;             \
	}
WRAP(cJSON *, cJSON_GetObjectItemCaseSensitive, "", (const cJSON *json, const char *path),
     (json, path))
WRAP(const cJSON *, json_get, ".", (const cJSON *json, const char *path), (json, path))
WRAP(const char *, json_string, ".", (const cJSON *json, const char *path, const char *other),
     (json, path, other))
WRAP(double, json_number, ".", (const cJSON *json, const char *path, double other),
     (json, path, other))
WRAP(bool, json_bool, ".", (const cJSON *json, const char *path, bool other), (json, path, other))
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* Returns what the decoder looked for outside these fields. */
static const char *decode_sample(enum kube_kind kind, const char *fields)
{
	AUTO(kube_object_unref) const struct kube_object *object = NULL;
	AUTO(free) char *text = text_printf("{" METADATA ",%s}", samples[kind] ?: "'spec':{}");
	AUTO(cJSON_Delete) cJSON *json = cJSON_Parse(with_double_quotes((char[TEXT_SIZE]){}, text));
	struct parse_error error;

	assert_non_null(json);
	traced = json;
	traced_fields = fields;
	unlisted[0] = '\0';
	lookups = 0;
	kube_decode(&object, kind, json, DECODE_API, &error);
	traced = NULL;
	assert_true(lookups > 0);
	return unlisted;
}

static void no_decoder_reads_a_field_that_the_table_lacks(void **state)
{
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		if (*decode_sample(kind, kube_fields(kind)))
			fail_msg("add these of %s to lib/kube/objects/fields.c:%s",
				 kube_kinds[kind].name, unlisted);
	}
}

static void a_field_that_a_table_lacks_is_noticed(void **state)
{
	const char *found =
		decode_sample(KUBE_NODE, "metadata,spec(taints(x)),status(nodeInfo(x))");

	assert_non_null(strstr(found, " key"));
	assert_non_null(strstr(found, " status.nodeInfo.bootID"));
}

static void the_samples_have_every_object_that_is_kept_in_part(void **state)
{
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		for (const char *at = kube_fields(kind); *at; at += !!*at) {
			int length = (int)strcspn(at, ",()");
			AUTO(free) char *key = text_printf("'%.*s':", length, at);

			at += length;
			if (*at == '(' && !strstr(METADATA, key) &&
			    !strstr(samples[kind] ?: "", key))
				fail_msg("give the sample %s an object %s", kube_kinds[kind].name,
					 key);
		}
	}
}

static void the_filter_keeps_what_is_chosen(void **state)
{
	static const char *const cases[][3] = {
		{ "a", "{'a':1,'ab':2,'b':{'a':3}}", "{'a':1}" },
		{ "b", " { 'a' : [ 1 , '}' ] , 'b' : null } ", "{'b':null }" },
		{ "a(x),c", "{'a':[{'x':1,'y':2},{'y':3},4],'c':'\\''}",
		  "{'a':[{'x':1},{},4],'c':'\\''}" },
		{ "a(x)", "{'z':'\\\\','a':[[{'y':1}]]}", "{'a':[[{'y':1}]]}" },
		{ "a(x),*", "{'a':{'y':1},'b':{'y':1}}", "{'a':{},'b':{'y':1}}" },
		{ "w/*,*.w/*", "{'w/a':1,'x.w/':2,'xw/a':3,'w':4}", "{'w/a':1,'x.w/':2}" },
		{ "a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p(x),q(y),r",
		  "{'q':{'x':1,'y':2},'z':3,'p':{'x':4,'y':5},'r':6,'a':7}",
		  "{'q':{'y':2},'p':{'x':4},'r':6,'a':7}" },
		{ "a", "{'a':1 'b'}", "{'a':1 'b'}" },
		{ "a", "{'b'}", NULL },
		{ "a", "{'b':1,}", NULL },
		{ "a(x)", "{'a':[{},]}", NULL },
		{ "a", "{'a':'b", NULL },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		char text[TEXT_SIZE], expected[TEXT_SIZE];
		size_t size = strlen(with_double_quotes(text, cases[i][1]));

		assert_int_equal(json_fields_filter(cases[i][0], text, &size),
				 cases[i][2] ? 0 : -EINVAL);
		text[size] = '\0';
		if (cases[i][2])
			assert_string_equal(text, with_double_quotes(expected, cases[i][2]));
	}
}

static void a_scan_finds_the_end_wherever_escapes_and_cuts_fall(void **state)
{
	static const char *const middles[] = { "", "\\\"", "\\\\", "\\\\\\\"", "\xc2\xa2#]" };

	for (size_t i = 0; i < ARRAY_SIZE(middles) * 20 * 20; i++) {
		AUTO(free)
		char *text = text_printf("{\"%*s%s%*s\":1}{\"more text\"}", (int)(i % 20), "}",
					 middles[i / 400], (int)(i / 20 % 20), "");
		size_t size = strlen(text), end = strrchr(text, '{') - text;

		for (size_t cut = 0; cut < end; cut++) {
			struct json_scanner scanner = {};

			assert_int_equal(json_scan(&scanner, text, cut), cut);
			assert_int_equal(json_scan(&scanner, text + cut, size - cut), end - cut);
			assert_int_equal(scanner.depth, 0);
		}
	}
}

static void fields_cover_only_what_they_keep(void **state)
{
	static const struct {
		const char *fields, *wanted;
		bool covered;
	} cases[] = {
		{ "a,b(x,y)", "b(y),a", true }, { "a", "a(x)", true },
		{ "a(x)", "a", false },		{ "a(x)", "a(x,y)", false },
		{ "a", "a,b", false },		{ "w/*", "w/a,w/*", true },
		{ "w/a", "w/*", false },	{ "a(x),*", "a(x),b,*", true },
		{ "a(x),*", "*", false },	{ "a(x)", "a(((", false },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		assert_int_equal(json_fields_cover(cases[i].fields, cases[i].wanted),
				 cases[i].covered);
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++)
		assert_true(json_fields_cover(kube_fields(kind), kube_fields(kind)));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(no_decoder_reads_a_field_that_the_table_lacks),
		cmocka_unit_test(a_field_that_a_table_lacks_is_noticed),
		cmocka_unit_test(the_samples_have_every_object_that_is_kept_in_part),
		cmocka_unit_test(the_filter_keeps_what_is_chosen),
		cmocka_unit_test(a_scan_finds_the_end_wherever_escapes_and_cuts_fall),
		cmocka_unit_test(fields_cover_only_what_they_keep),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
