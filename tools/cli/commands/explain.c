/* weft explain: asks an agent, or with -f evaluates manifests with the same library. */
#include <stdio.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/kube/manifest/files.h"
#include "lib/kube/manifest/load.h"
#include "lib/kube/manifest/workload.h"
#include "lib/policy/explain.h"
#include "tools/cli/cluster/agent_settings.h"
#include "tools/cli/cluster/cluster.h"
#include "tools/cli/cluster/objects.h"
#include "weft/drop.h"

/* Scripts must be able to tell a drop from a question that went unanswered. */
enum explain_exit {
	EXPLAIN_FORWARDED = CLI_OK,
	EXPLAIN_DROPPED = CLI_FAILED,
	EXPLAIN_NO_ANSWER = CLI_USAGE,
};

#define TEXT_SIZE 640

static const struct cli_option options[] = {
	{ "from", 0, "NAME|IP",
	  "who opens the connection: a pod or a workload, as [KIND/]NS/NAME" },
	{ "to", 0, "NAME|IP", "where to; also a Service, as svc/NS/NAME, or a DNS name" },
	{ "port", 0, "N[/udp|/sctp]", "the destination port, TCP by default; or icmp" },
	{ "namespace", 'n', "NS", "the namespace of names and manifests that have none" },
	{ "ipv6", '6', NULL, "use IPv6 where both ends have both families" },
	{ "filename", 'f', "PATH", "judge these manifests (a file, a folder or -); repeatable" },
	{ "live", 0, NULL, "judge the cluster of your kubeconfig, with the manifests applied" },
	{},
};

/* CronJobs are read too, because they have no pod to ask about between their runs. */
static int read_cluster(struct object_reader *reader)
{
	int err = 0;

	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT && !err; kind++) {
		if (kind != KUBE_LEASE)
			err = object_reader_list(reader, kind, NULL);
	}
	if (!err)
		err = object_reader_list_workloads(reader, WORKLOAD_CRON_JOB, NULL);
	return err ? fail(err, "%s", reader->error.message) : 0;
}

static int ask_manifests(struct cli *cli, struct explain_query query, cJSON **reply)
{
	AUTO(loader_clear) struct loader loader = { .namespace = cli_value(cli, "namespace") };
	AUTO(object_reader_close)
	struct object_reader reader = { .visit = loader_add_live, .context = &loader };
	AUTO(agent_settings_clear) struct agent_settings settings = {};
	AUTO(store_free) struct store *store = NULL;
	struct parse_error error;
	int err = store_new(&store);

	if (err)
		return fail_errno(err, "reading the manifests");
	if (cli_flag(cli, "live") && object_reader_open(&reader, cli))
		return -EIO;
	/* That is where kubectl would apply them. */
	if (reader.client && !loader.namespace)
		loader.namespace = kube_client_namespace(reader.client);
	for (size_t i = 0; i < cli->given_count && !err; i++) {
		if (strcmp(cli->given[i].option->name, "filename") == 0)
			err = manifest_visit_path(cli->given[i].value, loader_add_document, &loader,
						  &error);
	}
	if (!err && cli_flag(cli, "live") && read_cluster(&reader))
		return -EIO;
	if (!err)
		err = loader_fill(&loader, store, &error);
	if (!err && cli_flag(cli, "live") && !agent_settings_read(&settings, store))
		loader_note(
			&loader,
			"No pod of Weft's agent was found, so its default settings are assumed.");
	query.settings = &settings.policy;
	query.gateways = json_get(settings.config, "gateways");
	query.store = store;
	query.notes = loader.notes;
	if (!err)
		err = explain(&query, reply, &error);
	return err ? fail(err, "%s", error.message) : 0;
}

static int ask_agent(struct cli *cli, const struct explain_query *query, cJSON **reply)
{
	AUTO(free) char *from = text_url_encode(query->from);
	AUTO(free) char *to = text_url_encode(query->to);
	AUTO(free) char *port = text_url_encode(query->port);
	AUTO(free) char *path = NULL;

	if (from && to && port)
		path = text_printf("/v1/explain?from=%s&to=%s&port=%s%s", from, to, port,
				   query->ipv6 ? "&ipv6=true" : "");
	return path ? cli_get(cli, path, reply) : fail(-ENOMEM, "out of memory");
}

static const char *describe_end(char out[TEXT_SIZE], const cJSON *end)
{
	const char *pod = json_string(end, "pod", NULL), *node = json_string(end, "node", NULL);
	const char *address = json_string(end, "address", NULL);
	const char *name = json_string(end, "name", pod ?: node);

	if (name && address)
		snprintf(out, TEXT_SIZE, "%s (%s)", name, address);
	else
		snprintf(out, TEXT_SIZE, "%s", name ?: address ?: "");
	return out;
}

static const char *describe_policy(char out[TEXT_SIZE], const cJSON *policy, const char *direction)
{
	const char *namespace = json_string(policy, "namespace", "");
	const char *kind = json_string(policy, "kind", "");
	const char *rule_name = json_string(policy, "ruleName", NULL);
	int rule = (int)json_number(policy, "rule", -1);
	char place[80] = "";

	if (json_get(policy, "rulePath"))
		snprintf(place, sizeof(place), ", %s", json_string(policy, "rulePath", ""));
	else if (rule >= 0)
		snprintf(place, sizeof(place), ", %s[%d]", direction, rule);
	/* The tier's name says the kind of every other policy. */
	if (strncmp(kind, "Cilium", strlen("Cilium")) != 0)
		kind = "";
	snprintf(out, TEXT_SIZE, "%s%s%s%s%s%s%s%s%s", kind, kind[0] ? " " : "", namespace,
		 namespace[0] ? "/" : "", json_string(policy, "name", ""), place,
		 rule_name ? " \"" : "", rule_name ?: "", rule_name ? "\"" : "");
	return out;
}

static const char *describe_outcome(const char *outcome)
{
	static const char *const phrases[][2] = {
		{ "NotSelected", "no policy selects the pod" },
		{ "NoMatch", "no rule matches in" },
		{ "Accept", "allowed by" },
		{ "Deny", "denied by" },
		{ "Pass", "passed on by" },
		{ "Isolated", "isolated, and not allowed, by" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(phrases); i++) {
		if (strcmp(outcome, phrases[i][0]) == 0)
			return phrases[i][1];
	}
	return NULL;
}

static void print_tier(const cJSON *tier, const char *direction)
{
	const char *phrase = describe_outcome(json_string(tier, "outcome", ""));
	const cJSON *policies = json_get(tier, "policies");
	const cJSON *policy = policies ? policies->child : NULL;
	const char *name = json_string(tier, "tier", "");
	char text[TEXT_SIZE];

	if (!phrase || !policy) {
		cli_print_line("    %-14s %s", name, phrase ?: "not reached");
		return;
	}
	cli_print_line("    %-14s %s %s", name, phrase, describe_policy(text, policy, direction));
	for (policy = policy->next; policy; policy = policy->next)
		cli_print_line("    %-14s %*s %s", "", (int)strlen(phrase), "and",
			       describe_policy(text, policy, direction));
}

static void print_side(const cJSON *path, const char *direction)
{
	const cJSON *side = json_get(path, direction), *tier;
	const char *exempt = json_string(side, "exempt", NULL);

	cli_print_line("  %s: %s%s%s", direction, json_string(side, "verdict", ""),
		       exempt ? ", " : "", exempt ?: "");
	cJSON_ArrayForEach(tier, json_get(side, "tiers"))
		print_tier(tier, direction);
}

static void print_egress_gateway(const cJSON *gateway)
{
	const char *policy = json_string(gateway, "policy", NULL);
	const char *node = json_string(gateway, "node", NULL);
	const char *source =
		json_string(gateway, "address", json_string(gateway, "interface", "no address"));

	if (policy && node)
		cli_print_line("  route: by the egress gateway %s, from %s (%s)", node, source,
			       policy);
	else if (policy)
		cli_print_line("  route: by an egress gateway, but none is available (%s)", policy);
}

static const char *describe_reason(const char *reason)
{
#define X(name, number, meaning)        \
	if (strcmp(reason, #name) == 0) \
		return meaning;
	DROP_REASONS(X)
#undef X
	return reason;
}

static void print_verdict(const cJSON *reply, int dropped)
{
	const char *reason = json_string(reply, "reason", NULL);
	int paths = cJSON_GetArraySize(json_get(reply, "paths"));

	if (reason && dropped < paths)
		cli_print_line("DROPPED for %d of %d %s: %s (%s)", dropped, paths,
			       json_get(reply, "service") ? "backends" : "pods",
			       describe_reason(reason), reason);
	else if (reason)
		cli_print_line("DROPPED: %s (%s)", describe_reason(reason), reason);
	else if (json_bool(reply, "audit", false))
		cli_print_line("FORWARDED, but only because of a dry run (AUDIT)");
	else
		cli_print_line("FORWARDED");
}

static void print_report(const cJSON *reply)
{
	const char *service = json_string(reply, "service", NULL);
	char source[TEXT_SIZE], destination[TEXT_SIZE];
	const cJSON *item, *name;
	int dropped = 0;

	describe_end(source, json_get(reply, "source"));
	cJSON_ArrayForEach(item, json_get(reply, "paths")) {
		int port = (int)json_number(item, "destination.port", 0);
		char number[16] = "";

		if (port)
			snprintf(number, sizeof(number), "%d/", port);
		cli_print_line("%s -> %s%s%s%s %s%s", source, service ? "svc/" : "", service ?: "",
			       service ? " -> " : "",
			       describe_end(destination, json_get(item, "destination")), number,
			       json_string(reply, "protocol", ""));
		cJSON_ArrayForEach(name, json_get(item, "destination.learnedNames"))
			cli_print_line("  looked up as %s", cJSON_GetStringValue(name) ?: "");
		print_side(item, "egress");
		print_egress_gateway(json_get(item, "egressGateway"));
		print_side(item, "ingress");
		putchar('\n');
		dropped += json_get(item, "reason") != NULL;
	}
	cJSON_ArrayForEach(item, json_get(reply, "notes"))
		cli_print_line("Note: %s", cJSON_GetStringValue(item) ?: "");
	print_verdict(reply, dropped);
}

static bool needs_no_agent(const struct cli *cli)
{
	return cli_flag(cli, "filename") || cli_flag(cli, "live");
}

static int answer_here(struct cli *cli)
{
	AUTO(cJSON_Delete) cJSON *reply = NULL;
	struct explain_query query = {
		.from = cli_value(cli, "from"),
		.to = cli_value(cli, "to"),
		.port = cli_value(cli, "port"),
		.ipv6 = cli_flag(cli, "ipv6"),
	};

	if (needs_no_agent(cli) ? ask_manifests(cli, query, &reply)
				: ask_agent(cli, &query, &reply))
		return EXPLAIN_NO_ANSWER;

	if (!cli->json)
		print_report(reply);
	else if (cli_print_json(reply))
		return EXPLAIN_NO_ANSWER;
	return strcmp(json_string(reply, "verdict", ""), "FORWARDED") == 0 ? EXPLAIN_FORWARDED
									   : EXPLAIN_DROPPED;
}

/* Makes NAME into NS/NAME, and KIND/NAME into KIND/NS/NAME. The caller frees the result. */
static char *qualify(const char *name, const char *namespace)
{
	size_t length = strcspn(name, "/");
	AUTO(free) char *first = text_printf("%.*s", (int)length, name);
	struct ip_addr addr;

	if (!first || !namespace || addr_parse(name, &addr) == 0)
		return strdup(name);
	if (!name[length])
		return text_printf("%s/%s", namespace, name);
	if (explain_is_kind(first) && !strchr(name + length + 1, '/'))
		return text_printf("%s/%s%s", first, namespace, name + length);
	return strdup(name);
}

/* An agent gets whole names and no -n, which an older release would not know. */
static void rewrite_options(struct cli *cli, const char *from, const char *to)
{
	bool keeps_namespace = needs_no_agent(cli);
	size_t count = 0;

	for (size_t i = 0; i < cli->given_count; i++) {
		struct cli_given given = cli->given[i];

		if (strcmp(given.option->name, "from") == 0)
			given.value = from;
		if (strcmp(given.option->name, "to") == 0)
			given.value = to;
		if (keeps_namespace || strcmp(given.option->name, "namespace") != 0)
			cli->given[count++] = given;
	}
	cli->given_count = count;
}

static int explain_run(struct cli *cli)
{
	AUTO(free) char *from = qualify(cli_value(cli, "from") ?: "", cli_value(cli, "namespace"));
	const char *given = cli_value(cli, "to") ?: "";
	AUTO(free)
	char *to = qualify(given, explain_is_dns_name(given) ? NULL : cli_value(cli, "namespace"));
	int status;

	if (!cli_flag(cli, "from") || !cli_flag(cli, "to") || !cli_flag(cli, "port"))
		return cli_usage_error(cli, "--from, --to and --port are all needed");
	if (!from || !to)
		return fail(EXPLAIN_NO_ANSWER, "out of memory");
	rewrite_options(cli, from, to);
	if (!cli->cluster || needs_no_agent(cli))
		return answer_here(cli);

	/* Every agent knows every policy, but only the client's knows which backends it chooses. */
	status = cluster_forward_near(cli, from);
	return status < 0 ? EXPLAIN_NO_ANSWER : status;
}

const struct command explain_command = {
	.name = "explain",
	.summary = "Say whether one pod reaches another, and why",
	.details =
		"The exit status is 0 for FORWARDED, 1 for DROPPED, and 2 if there is no answer.\n"
		"A Service or a workload counts as DROPPED if any of its pods does. With -f and\n"
		"without --live, no cluster, agent or root is needed.\n"
		"\n"
		"  weft explain --from shop/web --to svc/shop/db --port 5432\n"
		"  weft explain --from shop/web --to api.stripe.com --port 443\n"
		"  weft explain -f deploy/ --from shop/web --to 10.0.0.10 --port 53/udp\n"
		"  kubectl weft explain --live -f new.yaml -n shop --from web --to sts/db --port 80",
	.options = options,
	.run = explain_run,
	.run_cluster = explain_run,
};
