/* weft policy suggest: prints what was observed as NetworkPolicy YAML. */
#include "lib/flow/aggregate/observations.h"

#include <inttypes.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/base/log.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-"
#define COMMENT_CHARACTERS NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZ._"
#define POLICY_NAME_SIZE 200

/* Always in quotes, since YAML reads "no" and "1.0" as other things than text. */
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

static bool is_neighbour(const struct peer *peer, const struct peer *other)
{
	return other != peer && peer_is_pods(other) &&
	       strcmp(other->name->namespace, peer->name->namespace) == 0;
}

/* If the other has all of the peer's labels, one that it has besides; else NULL. */
static const char *telling_label(const struct peer *peer, const struct peer *other)
{
	const struct flow_name *own = peer->name;

	if (!is_neighbour(peer, other))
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

static bool told_before(const struct peer *peers, const struct peer *peer, const struct peer *other,
			const char *key)
{
	for (; peers != other; peers = peers->hh.next) {
		const char *earlier = telling_label(peer, peers);

		if (earlier && strcmp(earlier, key) == 0)
			return true;
	}
	return false;
}

/* Selects the peer's pods, and no others that were seen: not even those with further labels. */
static void print_selector(const struct peer *peers, const struct peer *peer, int indent)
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
	for (const struct peer *other = peers; other; other = other->hh.next) {
		const char *key = telling_label(peer, other);

		if (!key || told_before(peers, peer, other, key))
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

static void print_peer(const struct peer *peers, const struct allowance *allowance)
{
	const struct peer *peer = allowance->peer;
	const char *name = peer->name ? peer->name->name : "";

	printf("    - %s:", allowance->egress ? "to" : "from");
	if (*name)
		printf(" # %.*s", (int)strspn(name, COMMENT_CHARACTERS), name);
	fputs("\n        - ", stdout);
	if (!peer->name || !peer_is_pods(peer)) {
		printf("ipBlock: {cidr: \"%s/%d\"}\n", addr_text(&peer->addr),
		       addr_is_v4(&peer->addr) ? 32 : 128);
		return;
	}
	if (strcmp(peer->name->namespace, allowance->subject->name->namespace) != 0) {
		fputs("namespaceSelector:\n            matchLabels:\n"
		      "              kubernetes.io/metadata.name: ",
		      stdout);
		print_quoted(peer->name->namespace);
		fputs("\n          ", stdout);
	}
	print_selector(peers, peer, 10);
}

static void print_rules(const struct observations *observations, const struct peer *subject,
			bool egress)
{
	const struct peer *previous = NULL;

	printf("  %s:", egress ? "egress" : "ingress");
	for (size_t i = 0; i < observations->allowance_count; i++) {
		const struct allowance *allowance = &observations->allowances[i];

		if (allowance->subject != subject || allowance->egress != egress)
			continue;
		if (!previous)
			putchar('\n');
		if (allowance->peer != previous) {
			print_peer(observations->peers, allowance);
			puts("      ports:");
		}
		previous = allowance->peer;
		printf("        - {port: %u, protocol: %s}\n", allowance->port,
		       proto_text(allowance->proto));
	}
	if (!previous)
		puts(" []");
}

static void format_base_name(char out[POLICY_NAME_SIZE], const struct peer *peer)
{
	snprintf(out, POLICY_NAME_SIZE, "%s", peer->name->name);
	for (; *out; out++)
		if (!strchr(NAME_CHARACTERS, *out))
			*out = '-';
}

/* Pods of one workload whose labels differ get a policy each. */
static void print_name(const struct peer *peers, const struct peer *subject)
{
	char name[POLICY_NAME_SIZE], other[POLICY_NAME_SIZE];
	int namesakes = 0;

	format_base_name(name, subject);
	for (; peers != subject; peers = peers->hh.next) {
		if (!peers->is_subject || !is_neighbour(subject, peers))
			continue;
		format_base_name(other, peers);
		namesakes += strcmp(name, other) == 0;
	}
	printf("  name: %s-observed", name + strspn(name, "-"));
	if (namesakes)
		printf("-%d", namesakes + 1);
	putchar('\n');
}

static void print_policy(const struct observations *observations, const struct peer *subject)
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
static bool is_wanted(const struct cli *cli, const struct peer *peer)
{
	bool named = false;

	if (!peer->is_subject)
		return false;
	for (size_t i = 0; i < cli->given_count; i++) {
		if (strcmp(cli->given[i].option->name, "namespace") != 0)
			continue;
		if (strcmp(cli->given[i].value, peer->name->namespace) == 0)
			return true;
		named = true;
	}
	return !named && strcmp(peer->name->namespace, "kube-system") != 0;
}

static void print_header(const struct cli *cli, const struct observations *observations,
			 const struct feed *feed)
{
	char from[FLOW_TIME_SIZE], to[FLOW_TIME_SIZE];

	printf("# Allows only what was seen from %.19sZ to %.19sZ. Review it before you apply it.\n",
	       flow_time_format(from, observations->begin_ns),
	       flow_time_format(to, observations->end_ns));
	if (!cli->cluster && !cli_flag(cli, "input-file"))
		puts("# Only one node was asked. kubectl weft policy suggest asks them all.");
	if (feed->lost)
		printf("# %" PRIu64 " events were lost, so some traffic may be missing.\n",
		       feed->lost);
	if (observations->inexpressible)
		printf("# %zu connections were not TCP, UDP or SCTP. No rule with ports allows them.\n",
		       observations->inexpressible);
}

static int print_policies(const struct cli *cli, const struct observations *observations,
			  const struct feed *feed)
{
	size_t count = 0;

	if (feed->incomplete)
		return fail(CLI_FAILED,
			    "policies from part of the cluster would deny the rest's traffic");
	for (const struct peer *peer = observations->peers; peer; peer = peer->hh.next) {
		if (!is_wanted(cli, peer))
			continue;
		if (!count++)
			print_header(cli, observations, feed);
		print_policy(observations, peer);
	}
	return count ? CLI_OK : fail(CLI_FAILED, "no traffic of any pod was seen");
}

static int suggest_run(struct cli *cli)
{
	struct observations observations = {};
	struct feed feed = { .fallback = "all",
			     .on_record = observations_add,
			     .context = &observations };
	int result = feed_run(cli, &feed) ?:
			     observations_conclude(&observations) ?:
			     print_policies(cli, &observations, &feed);

	observations_destroy(&observations);
	return result;
}

/* Any narrower filter would hide part of a pod's traffic, which its policy would then deny. */
static const struct cli_option options[] = {
	{ "namespace", 'n', "NS", "Write policies for this namespace; may be repeated" },
	QUERY_RANGES(FEED_OPTION){ "input-file", 0, "FILE",
				   "Read exported flows, not an agent; - is standard input" },
	{},
};

static const char *const outputs[] = { "yaml", NULL };

COMMAND(suggest, .name = "policy suggest",
	.summary = "Write NetworkPolicies that allow only the traffic seen",
	.details =
		"With no range, all the flows that are still held are used. With no namespace, all\n"
		"but kube-system get policies.\n\n"
		"  kubectl weft policy suggest -n shop --for 1h > policies.yaml",
	.options = options, .outputs = outputs, .whole_cluster = true, .run = suggest_run);
