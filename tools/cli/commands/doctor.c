/* kubectl weft doctor: runs the checks of tools/node/doctor on every node, and judges the pods. */
#include <string.h>

#include "tools/cli/cluster/health.h"
#include "tools/cli/doctor/report.h"

/* The checks print nothing until they are all done. */
#define DOCTOR_SILENCE_MS 120000

static void add_arguments(struct remote *remote, const char *first, const char *second)
{
	remote_add_argument(remote, "doctor");
	if (cli_flag(remote->cli, "preflight"))
		remote_add_argument(remote, "--preflight");
	remote_add_argument(remote, first);
	remote_add_argument(remote, second);
}

static cJSON *report_of(struct remote_node *node)
{
	AUTO(cJSON_Delete) cJSON *answer = remote_json(node);
	AUTO(cJSON_Delete) cJSON *problems = cJSON_CreateArray();
	cJSON *report = cJSON_CreateObject(), *findings;
	const cJSON *item;

	cJSON_AddStringToObject(report, "node", node->name);
	findings = cJSON_AddArrayToObject(report, "checks");
	cJSON_ArrayForEach(item, json_get(answer, "checks"))
		cJSON_AddItemToArray(findings, cJSON_Duplicate(item, true));
	if (!cJSON_GetArraySize(findings))
		finding_failed(findings, "node", "Run /opt/weft/weft doctor on the node itself.",
			       "it could not be checked: %s", remote_failure(node));
	health_check_pods(node, NULL, problems);
	cJSON_ArrayForEach(item, problems)
		finding_add(findings, json_bool(item, "past", false) ? "ok" : "failed", "pod",
			    json_string(item, "remedy", ""), "%s",
			    json_string(item, "message", ""));
	cJSON_AddBoolToObject(report, "healthy", findings && !findings_count_failures(findings));
	return report;
}

static int check_cluster(struct remote *remote, cJSON *all)
{
	cJSON *nodes = cJSON_AddArrayToObject(all, "nodes");
	bool healthy = true;
	int error;

	add_arguments(remote, "--output", "json");
	error = remote_exec(remote);
	for (size_t i = 0; i < remote->count && !error; i++) {
		AUTO(cJSON_Delete) cJSON *report = report_of(remote->nodes[i]);

		if (!report || !nodes)
			return fail(-ENOMEM, "out of memory");
		healthy &= json_bool(report, "healthy", false);
		cJSON_AddItemToArray(nodes, take(report));
	}
	cJSON_AddBoolToObject(all, "healthy", healthy);
	return error;
}

static void print_cluster(const cJSON *nodes)
{
	const cJSON *node;
	int failed = 0;

	cJSON_ArrayForEach(node, nodes) {
		const cJSON *findings = json_get(node, "checks");
		size_t failures = findings_count_failures(findings);

		cli_print_line("%s: %zu of %d checks failed", json_string(node, "node", ""),
			       failures, cJSON_GetArraySize(findings));
		findings_print(findings, true);
		failed += failures > 0;
	}
	if (failed)
		printf("\nChecks failed on %d of %d nodes.\n", failed, cJSON_GetArraySize(nodes));
	else
		puts("\nNo check failed.");
}

static int run_checks(struct cli *cli, struct remote *remote)
{
	AUTO(cJSON_Delete) cJSON *all = cJSON_CreateObject();
	bool one_node = cli_flag(cli, "node") && remote->count == 1;
	int error = check_cluster(remote, all);
	const cJSON *nodes = json_get(all, "nodes");

	if (error)
		return error;
	if (cli->json)
		error = cli_print_json(one_node ? nodes->child : all);
	else if (one_node)
		findings_print_report(json_get(nodes->child, "checks"));
	else
		print_cluster(nodes);
	return !error && json_bool(all, "healthy", false) ? CLI_OK : CLI_FAILED;
}

/* A node's archive is stored as it came, so a compromised node cannot choose the names of files. */
static int add_node_archive(struct remote_node *node, void *archive)
{
	size_t size = evbuffer_get_length(node->out);
	char name[ARCHIVE_NAME_SIZE];

	if (!node->done)
		return 0;
	archive_name_node(name, node->name);
	if (node->exit_status == 0 && size)
		archive_add(archive, name, evbuffer_pullup(node->out, -1), size);
	else
		log_warn("the archive lacks %s: %s", node->name, remote_failure(node));
	evbuffer_drain(node->out, size);
	return 0;
}

static void add_pods(struct archive *archive, const struct remote *remote)
{
	AUTO(cJSON_Delete) cJSON *all = cJSON_CreateObject();

	for (size_t i = 0; i < remote->count; i++) {
		const struct remote_node *node = remote->nodes[i];
		cJSON *pods = cJSON_AddArrayToObject(all, node->name);

		for (size_t j = 0; pods && j < node->pods.count; j++)
			cJSON_AddItemReferenceToArray(pods, node->pods.items[j].json);
	}
	archive_add_json(archive, "pods.json", all);
}

static int write_bundle(struct cli *cli, struct remote *remote)
{
	AUTO(cJSON_Delete) cJSON *all = cJSON_CreateObject();
	struct archive archive;
	int error = archive_open(&archive, cli), closing;

	if (error)
		return error;
	error = check_cluster(remote, all);
	archive_add_json(&archive, "doctor.json", all);
	add_pods(&archive, remote);
	if (!error) {
		add_arguments(remote, "--bundle", "-");
		remote->on_progress = add_node_archive;
		remote->context = &archive;
		error = remote_exec(remote);
	}
	closing = archive_close(&archive);
	for (size_t i = 0; i < remote->count && !error; i++)
		if (remote->nodes[i]->exit_status != 0)
			error = CLI_FAILED;
	return error ? error : closing;
}

static int doctor_run_cluster(struct cli *cli)
{
	AUTO(remote_close) struct remote *remote = NULL;
	int error;

	if (cli->arg_count && !cli_flag(cli, "bundle"))
		return cli_usage_error(cli, "unexpected argument \"%s\"", cli->args[0]);
	error = remote_open(&remote, cli, false);
	if (error)
		return error;
	remote->silence_ms = DOCTOR_SILENCE_MS;
	return cli_flag(cli, "bundle") ? write_bundle(cli, remote) : run_checks(cli, remote);
}

static const struct cli_option options[] = {
	{ "preflight", 0, NULL, "Try this kernel: load every program, and attach none" },
	{ "bundle", 0, NULL, "Write a support archive to FILE (- for standard output)" },
	{},
};

const struct command doctor_command = {
	.name = "doctor",
	.summary = "Check the nodes, and say what to do about each failure",
	.usage = "[FILE]",
	.details =
		"weft checks this node, and kubectl weft every node. The exit status is 1 if a check\n"
		"failed; with --bundle, if the archive lacks a node or was not written.\n"
		"--preflight needs no agent and changes nothing, so it is safe under another CNI.",
	.options = options,
	.max_args = 1,
	.run_cluster = doctor_run_cluster,
};
