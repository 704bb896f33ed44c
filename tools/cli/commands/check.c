/* weft policy check: says of each policy whether Weft enforces it as Cilium does. */
#include <stdio.h>
#include <string.h>

#include "lib/kube/decode/decode.h"
#include "lib/kube/manifest/files.h"
#include "lib/kube/manifest/other_kinds.h"
#include "lib/policy/differences.h"
#include "lib/policy/must.h"
#include "tools/cli/cluster/objects.h"

/* Scripts must be able to tell a difference from a question that went unanswered. */
enum check_exit {
	CHECK_SAME = CLI_OK,
	CHECK_DIFFERS = CLI_FAILED,
	CHECK_NO_ANSWER = CLI_USAGE,
};

#define BLOCK_NOTE \
	"an ipBlock also matches the pods and nodes in its range, unlike Cilium's default"

struct check {
	enum decode_source source;
	cJSON *policies;
	int differing;
};

static const struct cli_option options[] = {
	{ "filename", 'f', "PATH", "check these manifests (a file, a folder or -); repeatable" },
	{ "namespace", 'n', "NS",
	  "check only this namespace's policies and the cluster-wide ones" },
	{},
};

static void add_text(cJSON *list, const char *text)
{
	cJSON_AddItemToArray(list, must(cJSON_CreateString(text)));
}

static bool has_block(const struct kube_rules *rules)
{
	for (size_t i = 0; i < rules->count; i++) {
		for (size_t j = 0; j < rules->items[i].peer_count; j++) {
			if (rules->items[i].peers[j].kind == KUBE_PEER_NETWORK)
				return true;
		}
	}
	return false;
}

static void judge(const struct kube_policy *policy, cJSON *differences, cJSON *notes)
{
	AUTO(cJSON_Delete) cJSON *found = policy_differences(policy);
	const cJSON *text;

	if (policy->meta.error[0])
		add_text(differences, policy->meta.error);
	cJSON_ArrayForEach(text, found)
		add_text(differences, text->valuestring);
	for (size_t i = 0; i < policy->remark_count; i++) {
		if (!policy->remarks[i].differs)
			add_text(notes, policy->remarks[i].text);
	}
	if (policy->meta.kind == KUBE_POLICY &&
	    (has_block(&policy->specs->ingress) || has_block(&policy->specs->egress)))
		add_text(notes, BLOCK_NOTE);
}

static cJSON *describe(const struct check *check, const struct manifest_document *document)
{
	const char *namespace = json_string(document->json, "metadata.namespace", "");
	cJSON *json = must(cJSON_CreateObject());

	cJSON_AddStringToObject(json, "kind", document->kind);
	if (*namespace)
		cJSON_AddStringToObject(json, "namespace", namespace);
	cJSON_AddStringToObject(json, "name", json_string(document->json, "metadata.name", ""));
	if (check->source == DECODE_FILE) {
		cJSON_AddStringToObject(json, "file", document->file);
		cJSON_AddNumberToObject(json, "line", yaml_line(document->json));
	}
	return json;
}

/* A policy that cannot be read is a finding, and does not end the check. */
static int visit(void *context, const struct manifest_document *document, struct parse_error *error)
{
	AUTO(kube_object_unref) const struct kube_object *object = NULL;
	struct check *check = context;
	struct parse_error problem;
	int kind = manifest_kind(document, &problem);
	cJSON *json, *differences, *notes;

	if (kind == -ENOENT && other_kind_check_spelling(document, error))
		return -EINVAL;
	if (kind >= 0 ? !(KUBE_BIT(kind) & KUBE_POLICY_KINDS) : !other_kind_is_policy(document))
		return 0;
	json = describe(check, document);
	differences = must(cJSON_AddArrayToObject(json, "differences"));
	notes = must(cJSON_AddArrayToObject(json, "notes"));
	if (kind == -ENOENT)
		add_text(differences, "Weft does not enforce this kind");
	else if (kind < 0 || kube_decode(&object, kind, document->json, check->source, &problem))
		add_text(differences, problem.message);
	else
		judge(kube_as_policy(object), differences, notes);
	cJSON_AddBoolToObject(json, "same", !differences->child);
	cJSON_AddItemToArray(check->policies, json);
	check->differing += differences->child != NULL;
	return 0;
}

static int check_files(const struct cli *cli, struct check *check)
{
	struct parse_error error;
	int err = 0;

	check->source = DECODE_FILE;
	for (size_t i = 0; i < cli->given_count && !err; i++) {
		if (strcmp(cli->given[i].option->name, "filename") == 0)
			err = manifest_visit_path(cli->given[i].value, visit, check, &error);
	}
	for (size_t i = 0; i < cli->arg_count && !err; i++)
		err = manifest_visit_path(cli->args[i], visit, check, &error);
	if (err)
		return fail(err, "%s", error.message);
	return check->policies->child ? 0 : fail(-ENOENT, "the manifests hold no network policy");
}

static int check_cluster(const struct cli *cli, struct check *check)
{
	AUTO(object_reader_close)
	struct object_reader reader = { .visit = visit, .context = check };
	int err = object_reader_open(&reader, cli);

	if (err)
		return err;
	check->source = DECODE_API;
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT && !err; kind++) {
		const char *namespace =
			kube_kinds[kind].namespaced ? cli_value(cli, "namespace") : NULL;

		if (KUBE_BIT(kind) & KUBE_POLICY_KINDS)
			err = object_reader_list(&reader, kind, namespace);
	}
	return err ? fail(err, "%s", reader.error.message) : 0;
}

static void print_policy(const cJSON *policy)
{
	const char *namespace = json_string(policy, "namespace", "");
	AUTO(free) char *where = NULL;
	const cJSON *text;

	if (json_get(policy, "file"))
		where = text_printf(" (%s:%.0f)", json_string(policy, "file", ""),
				    json_number(policy, "line", 0));
	cli_print_line("%-8s %s %s%s%s%s", json_bool(policy, "same", false) ? "SAME" : "DIFFERS",
		       json_string(policy, "kind", ""), namespace, *namespace ? "/" : "",
		       json_string(policy, "name", ""), where ?: "");
	cJSON_ArrayForEach(text, json_get(policy, "differences"))
		cli_print_line("         %s", text->valuestring);
	cJSON_ArrayForEach(text, json_get(policy, "notes"))
		cli_print_line("         Note: %s", text->valuestring);
}

static int check_run(struct cli *cli)
{
	AUTO(cJSON_Delete) cJSON *report = must(cJSON_CreateObject());
	struct check check = { .policies = must(cJSON_AddArrayToObject(report, "policies")) };
	bool has_files = cli_flag(cli, "filename") || cli->arg_count;
	const cJSON *policy;
	int total;

	if (has_files && cli_flag(cli, "namespace"))
		return cli_usage_error(cli, "--namespace is for a cluster, not for manifests");
	if (has_files ? check_files(cli, &check) : check_cluster(cli, &check))
		return CHECK_NO_ANSWER;
	total = cJSON_GetArraySize(check.policies);
	cJSON_AddNumberToObject(report, "same", total - check.differing);
	cJSON_AddNumberToObject(report, "differing", check.differing);
	if (cli->json && cli_print_json(report))
		return CHECK_NO_ANSWER;
	if (!cli->json) {
		cJSON_ArrayForEach(policy, check.policies)
			print_policy(policy);
		cli_print_line("%d of %d policies are enforced the same.", total - check.differing,
			       total);
	}
	return check.differing ? CHECK_DIFFERS : CHECK_SAME;
}

const struct command check_command = {
	.name = "policy check",
	.summary = "Say which policies Weft enforces as Cilium does",
	.usage = "[PATH]...",
	.details =
		"It checks manifests, or else the cluster of your kubeconfig, which need not run Weft.\n"
		"The exit status is 0 if all are the same, 1 if any differs, and 2 if there is no answer.\n"
		"\n"
		"  kubectl weft policy check\n"
		"  weft policy check -f deploy/",
	.options = options,
	.max_args = SIZE_MAX,
	.run = check_run,
	.run_cluster = check_run,
};
