/* weft explain: asks an agent, or with -f evaluates manifests with the same library. */
#include <stdio.h>
#include <string.h>

#include "lib/kube/manifest/load.h"
#include "lib/policy/explain.h"
#include "tools/cli/cluster/cluster.h"
#include "weft/drop.h"

/* Scripts must be able to tell a drop from a question that went unanswered. */
enum explain_exit {
	EXPLAIN_FORWARDED = CLI_OK,
	EXPLAIN_DROPPED = CLI_FAILED,
	EXPLAIN_NO_ANSWER = CLI_USAGE,
};

#define TEXT_SIZE 640

static const struct cli_option options[] = {
	{ "from", 0, "POD|IP", "who opens the connection; a pod is NAMESPACE/NAME" },
	{ "to", 0, "POD|IP|svc/NS/NAME", "where to" },
	{ "port", 0, "N[/udp|/sctp]", "the destination port, TCP by default; or icmp" },
	{ "ipv6", '6', NULL, "use IPv6 where both ends have both families" },
	{ "filename", 'f', "PATH", "judge these manifests (a file, a folder or -); repeatable" },
	{},
};

static int ask_manifests(struct cli *cli, struct explain_query *query, cJSON **reply)
{
	AUTO(free) const char **paths = calloc(cli->given_count, sizeof(*paths));
	AUTO(store_free) struct store *store = NULL;
	struct parse_error error;
	size_t count = 0;
	int err = paths ? store_new(&store) : -ENOMEM;

	if (err)
		return fail_errno(err, "reading the manifests");
	for (size_t i = 0; i < cli->given_count; i++) {
		if (strcmp(cli->given[i].option->name, "filename") == 0)
			paths[count++] = cli->given[i].value;
	}
	query->store = store;
	err = store_load_paths(store, paths, count, &error);
	if (!err)
		err = explain(query, reply, &error);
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
	const char *name = pod ?: node;

	if (name && address)
		snprintf(out, TEXT_SIZE, "%s (%s)", name, address);
	else
		snprintf(out, TEXT_SIZE, "%s", name ?: address ?: "");
	return out;
}

static const char *describe_policy(char out[TEXT_SIZE], const cJSON *policy, const char *direction)
{
	const char *namespace = json_string(policy, "namespace", "");
	const char *rule_name = json_string(policy, "ruleName", NULL);
	int rule = (int)json_number(policy, "rule", -1);
	char place[32] = "";

	if (rule >= 0)
		snprintf(place, sizeof(place), ", %s[%d]", direction, rule);
	snprintf(out, TEXT_SIZE, "%s%s%s%s%s%s%s", namespace, namespace[0] ? "/" : "",
		 json_string(policy, "name", ""), place, rule_name ? " \"" : "", rule_name ?: "",
		 rule_name ? "\"" : "");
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
		cli_print_line("DROPPED for %d of %d backends: %s (%s)", dropped, paths,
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
	const cJSON *item;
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
		print_side(item, "egress");
		print_side(item, "ingress");
		putchar('\n');
		dropped += json_get(item, "reason") != NULL;
	}
	cJSON_ArrayForEach(item, json_get(reply, "notes"))
		cli_print_line("Note: %s", cJSON_GetStringValue(item) ?: "");
	print_verdict(reply, dropped);
}

static int explain_run(struct cli *cli)
{
	AUTO(cJSON_Delete) cJSON *reply = NULL;
	struct explain_query query = {
		.settings = &(struct policy_settings){},
		.from = cli_value(cli, "from"),
		.to = cli_value(cli, "to"),
		.port = cli_value(cli, "port"),
		.ipv6 = cli_flag(cli, "ipv6"),
	};

	if (!query.from || !query.to || !query.port)
		return cli_usage_error(cli, "--from, --to and --port are all needed");
	if (cli_value(cli, "filename") ? ask_manifests(cli, &query, &reply)
				       : ask_agent(cli, &query, &reply))
		return EXPLAIN_NO_ANSWER;

	if (!cli->json)
		print_report(reply);
	else if (cli_print_json(reply))
		return EXPLAIN_NO_ANSWER;
	return strcmp(json_string(reply, "verdict", ""), "FORWARDED") == 0 ? EXPLAIN_FORWARDED
									   : EXPLAIN_DROPPED;
}

/* Every agent knows every policy, but only the client's own knows which backends it chooses. */
static int explain_run_cluster(struct cli *cli)
{
	if (cli_flag(cli, "filename"))
		return explain_run(cli);
	return cluster_forward_near(cli, cli_value(cli, "from"));
}

const struct command explain_command = {
	.name = "explain",
	.summary = "Say whether one pod reaches another, and why",
	.details =
		"The exit status is 0 for FORWARDED, 1 for DROPPED, and 2 if there is no answer.\n"
		"A Service counts as DROPPED if any of its backends does. With -f, no cluster,\n"
		"agent or root is needed.\n"
		"\n"
		"  weft explain --from shop/web --to svc/shop/db --port 5432\n"
		"  weft explain -f deploy/ --from shop/web --to 10.0.0.10 --port 53/udp",
	.options = options,
	.run = explain_run,
	.run_cluster = explain_run_cluster,
};
