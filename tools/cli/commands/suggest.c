/* weft policy suggest: prints what was observed as NetworkPolicy YAML. */
#include <inttypes.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/flow/aggregate/observations.h"
#include "tools/cli/flow/input.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-"
#define COMMENT_CHARACTERS NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZ._"
#define POLICY_NAME_SIZE 200

/* Text is always quoted, since YAML would read no as a boolean and 1.0 as a number. */
static void print_quoted(const char *text)
{
	putchar('"');
	for (; *text; text++) {
		if (*text < ' ' || *text > '~' || *text == '"' || *text == '\\')
			printf("\\x%02x", (unsigned char)*text);
		else
			putchar(*text);
	}
	putchar('"');
}

static bool shares_namespace(const struct observed_peer *peer, const struct observed_peer *other)
{
	return other != peer && peer_is_pods(other) &&
	       strcmp(other->name->namespace, peer->name->namespace) == 0;
}

/* If the peer's labels would select the other too, returns a label that only the other has. */
static const char *distinguishing_label(const struct observed_peer *peer,
					const struct observed_peer *other)
{
	const struct flow_name *own = peer->name;

	if (!shares_namespace(peer, other))
		return NULL;
	for (size_t i = 0; i < own->item_count; i += 2) {
		const char *value = flow_name_label(other->name, own->items[i]);

		if (!value || strcmp(value, own->items[i + 1]) != 0)
			return NULL;
	}
	for (size_t i = 0; i < other->name->item_count; i += 2)
		if (!flow_name_label(own, other->name->items[i]))
			return other->name->items[i];
	return NULL;
}

static bool is_excluded_already(const struct observed_peer *peers, const struct observed_peer *peer,
				const struct observed_peer *other, const char *key)
{
	for (; peers != other; peers = peers->next) {
		const char *earlier = distinguishing_label(peer, peers);

		if (earlier && strcmp(earlier, key) == 0)
			return true;
	}
	return false;
}

/* Selects the peer's pods, and no others that were seen: not even those with further labels. */
static void print_selector(const struct observed_peer *peers, const struct observed_peer *peer,
			   int indent)
{
	const struct flow_name *name = peer->name;
	bool excludes = false;

	fputs("podSelector:", stdout);
	if (name->item_count)
		printf("\n%*smatchLabels:", indent + 2, "");
	for (size_t i = 0; i < name->item_count; i += 2) {
		printf("\n%*s", indent + 4, "");
		print_quoted(name->items[i]);
		fputs(": ", stdout);
		print_quoted(name->items[i + 1]);
	}
	for (const struct observed_peer *other = peers; other; other = other->next) {
		const char *key = distinguishing_label(peer, other);

		if (!key || is_excluded_already(peers, peer, other, key))
			continue;
		if (!excludes)
			printf("\n%*smatchExpressions:", indent + 2, "");
		excludes = true;
		printf("\n%*s- {key: ", indent + 4, "");
		print_quoted(key);
		fputs(", operator: DoesNotExist}", stdout);
	}
	puts(name->item_count || excludes ? "" : " {}");
}

static void print_peer(const struct observed_peer *peers, const struct observed_rule *rule)
{
	const struct observed_peer *peer = rule->peer;
	const char *name = peer->name ? peer->name->name : "";

	printf("    - %s:", rule->egress ? "to" : "from");
	if (*name)
		printf(" # %.*s", (int)strspn(name, COMMENT_CHARACTERS), name);
	fputs("\n        - ", stdout);
	if (!peer->name || !peer_is_pods(peer)) {
		printf("ipBlock: {cidr: \"%s/%d\"}\n", addr_text(&peer->addr),
		       addr_is_v4(&peer->addr) ? 32 : 128);
		return;
	}
	if (strcmp(peer->name->namespace, rule->subject->name->namespace) != 0) {
		fputs("namespaceSelector:\n            matchLabels:\n"
		      "              kubernetes.io/metadata.name: ",
		      stdout);
		print_quoted(peer->name->namespace);
		fputs("\n          ", stdout);
	}
	print_selector(peers, peer, 10);
}

static void print_rules(const struct observations *observations,
			const struct observed_peer *subject, bool egress)
{
	const struct observed_peer *previous = NULL;

	printf("  %s:", egress ? "egress" : "ingress");
	for (size_t i = 0; i < observations->rule_count; i++) {
		const struct observed_rule *rule = &observations->rules[i];

		if (rule->subject != subject || rule->egress != egress)
			continue;
		if (!previous)
			putchar('\n');
		if (rule->peer != previous) {
			print_peer(observations->peers, rule);
			puts("      ports:");
		}
		previous = rule->peer;
		printf("        - {port: %u, protocol: %s}\n", rule->port, proto_text(rule->proto));
	}
	if (!previous)
		puts(" []");
}

static void format_base_name(char out[POLICY_NAME_SIZE], const struct observed_peer *peer)
{
	snprintf(out, POLICY_NAME_SIZE, "%s", peer->name->name);
	for (; *out; out++)
		if (!strchr(NAME_CHARACTERS, *out))
			*out = '-';
}

/* Pods of one workload whose labels differ get a policy each, with a number in its name. */
static void print_name(const struct observed_peer *peers, const struct observed_peer *subject)
{
	char name[POLICY_NAME_SIZE], other[POLICY_NAME_SIZE];
	int duplicates = 0;

	format_base_name(name, subject);
	for (; peers != subject; peers = peers->next) {
		if (!peers->is_subject || !shares_namespace(subject, peers))
			continue;
		format_base_name(other, peers);
		duplicates += strcmp(name, other) == 0;
	}
	printf("  name: %s-observed", name + strspn(name, "-"));
	if (duplicates)
		printf("-%d", duplicates + 1);
	putchar('\n');
}

static void print_policy(const struct observations *observations,
			 const struct observed_peer *subject)
{
	puts("---");
	if (!subject->name->item_count)
		puts("# These pods have no label to select them by, so this may isolate others too.");
	puts("apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata:");
	print_name(observations->peers, subject);
	fputs("  namespace: ", stdout);
	print_quoted(subject->name->namespace);
	fputs("\nspec:\n  ", stdout);
	print_selector(observations->peers, subject, 2);
	puts("  policyTypes: [Ingress, Egress]");
	print_rules(observations, subject, false);
	print_rules(observations, subject, true);
}

/* Isolating the system's pods can take a cluster down, so they must be asked for by name. */
static bool is_wanted(const struct cli *cli, const struct observed_peer *peer)
{
	if (!peer->is_subject)
		return false;
	if (cli_flag(cli, "namespace"))
		return cli_has_value(cli, "namespace", peer->name->namespace);
	return strcmp(peer->name->namespace, "kube-system") != 0;
}

static void print_header(const struct cli *cli, const struct observations *observations,
			 const struct flow_input *input)
{
	char from[FLOW_TIME_SIZE], to[FLOW_TIME_SIZE];

	printf("# Allows only what was seen from %.19sZ to %.19sZ. Review it before you apply it.\n",
	       flow_time_format(from, observations->begin_ns),
	       flow_time_format(to, observations->end_ns));
	if (!cli->cluster && !cli_flag(cli, "input-file"))
		puts("# Only one node was asked. kubectl weft policy suggest asks them all.");
	if (input->lost)
		printf("# %" PRIu64 " events were lost, so some traffic may be missing.\n",
		       input->lost);
	if (observations->portless_count)
		printf("# %zu connections were not TCP, UDP or SCTP. No rule with ports allows them.\n",
		       observations->portless_count);
}

static int print_policies(const struct cli *cli, const struct observations *observations,
			  const struct flow_input *input)
{
	size_t count = 0;

	if (input->incomplete)
		return fail(CLI_FAILED,
			    "policies from part of the cluster would deny the rest's traffic");
	for (const struct observed_peer *peer = observations->peers; peer; peer = peer->next) {
		if (!is_wanted(cli, peer))
			continue;
		if (!count++)
			print_header(cli, observations, input);
		print_policy(observations, peer);
	}
	return count ? CLI_OK : fail(CLI_FAILED, "no traffic of any pod was seen");
}

static int on_record(const struct input_record *record, void *observations)
{
	return observations_add(observations, &record->flow);
}

static int suggest_run(struct cli *cli)
{
	struct observations observations = {};
	struct flow_input input = { .default_range = "all",
				    .on_record = on_record,
				    .context = &observations };
	int result = input_read(cli, &input);

	if (!result)
		result = observations_make_rules(&observations);
	if (!result)
		result = print_policies(cli, &observations, &input);
	observations_destroy(&observations);
	return result;
}

/* Any narrower filter would hide part of a pod's traffic, which its policy would then deny. */
static const struct cli_option options[] = {
	{ "namespace", 'n', "NS", "Write policies for this namespace; may be repeated" },
	QUERY_RANGES(INPUT_OPTION){ "input-file", 0, "FILE",
				    "Read exported flows, not an agent; - is standard input" },
	{},
};

static const char *const outputs[] = { "yaml", NULL };

const struct command suggest_command = {
	.name = "policy suggest",
	.summary = "Write NetworkPolicies that allow only the traffic seen",
	.details =
		"With no range, all the flows that are still held are used. With no namespace, all\n"
		"but kube-system get policies.\n\n"
		"  kubectl weft policy suggest -n shop --for 1h > policies.yaml",
	.options = options,
	.outputs = outputs,
	.run = suggest_run,
	.run_cluster = suggest_run,
};
