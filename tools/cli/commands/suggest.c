/* weft policy suggest: watches flows, and says how far the policies made from them can be trusted.
 */
#include <inttypes.h>
#include <string.h>

#include "tools/cli/flow/input.h"
#include "tools/cli/suggest/inventory.h"
#include "tools/cli/suggest/policies.h"

struct watched_node {
	struct hash_node node;
	uint64_t begin_ns; /* since when all its traffic is known */
	char name[];
};

struct watch {
	struct observations observations;
	struct hash_index nodes;
	uint64_t begin_ns, end_ns;
	bool followed;
};

static void add_time(struct watch *watch, uint64_t time_ns)
{
	if (!watch->begin_ns || time_ns < watch->begin_ns)
		watch->begin_ns = time_ns;
	if (time_ns > watch->end_ns)
		watch->end_ns = time_ns;
}

static int on_time(uint64_t time_ns, void *context)
{
	struct watch *watch = context;

	watch->followed = true;
	add_time(watch, time_ns);
	return 0;
}

/* The node's traffic is known from this time on. */
static int add_node(struct watch *watch, const char *name, uint64_t time_ns)
{
	struct watched_node *node = hash_find_string(&watch->nodes, name);

	if (!node) {
		node = calloc(1, sizeof(*node) + strlen(name) + 1);
		if (!node)
			return fail(-ENOMEM, "out of memory");
		memcpy(node->name, name, strlen(name));
		hash_add_string(&watch->nodes, node, node, name);
	}
	if (!node->begin_ns || time_ns < node->begin_ns)
		node->begin_ns = time_ns;
	add_time(watch, time_ns);
	return 0;
}

/* Records that the totals have counted are used too, since they tell more about each connection. */
static int on_record(const struct input_record *record, void *context)
{
	struct watch *watch = context;

	if (observations_add(&watch->observations, &record->flow))
		return fail(-ENOMEM, "out of memory");
	return add_node(watch, record->node, record->flow.time_ns);
}

static int on_span(const struct totals_span *span, const char *node, void *watch)
{
	add_time(watch, span->from_ns);
	add_time(watch, span->to_ns);
	return add_node(watch, node, span->complete_ns);
}

static int on_total(const struct total *total, const char *node, void *context)
{
	struct watch *watch = context;

	if (observations_add_total(&watch->observations, total))
		return fail(-ENOMEM, "out of memory");
	return 0;
}

/* A busy node's history is overwritten sooner, so its pods were seen for less than the whole. */
static void print_time_seen(const struct watch *watch)
{
	char from[FLOW_TIME_SIZE], to[FLOW_TIME_SIZE], length[DURATION_TEXT_SIZE];
	uint64_t whole_ns = watch->end_ns - watch->begin_ns;
	const struct watched_node *latest = NULL;

	print_comment("Allows only what was seen in %s, from %.19sZ to %.19sZ.",
		      text_format_duration(length, whole_ns / NS_PER_MS),
		      flow_time_format(from, watch->begin_ns), flow_time_format(to, watch->end_ns));
	hash_for_each(const struct watched_node, node, &watch->nodes) {
		if (!latest || node->begin_ns > latest->begin_ns)
			latest = node;
	}
	if (!watch->followed && latest && latest->begin_ns - watch->begin_ns > whole_ns / 10)
		print_comment("The records of %s cover only the last %s of that.", latest->name,
			      text_format_duration(length,
						   (watch->end_ns - latest->begin_ns) / NS_PER_MS));
	print_comment("Whatever happens less often will be denied. Review it before you apply it.");
}

static void print_header(const struct cli *cli, const struct watch *watch,
			 const struct flow_input *input)
{
	print_time_seen(watch);
	if (!cli->cluster && !cli_flag(cli, "input-file"))
		print_comment(
			"Only one node was asked. kubectl weft policy suggest asks them all.");
	if (cli->cluster && cli_flag(cli, "node") && !cli_flag(cli, "input-file"))
		print_comment(
			"Only the nodes of --node were asked. Other nodes' traffic is missing.");
	for (size_t i = 0; i < input->gap_count && i < INPUT_GAPS_MAX; i++)
		print_comment("The %s.", input->gaps[i]);
	if (input->gap_count > INPUT_GAPS_MAX)
		print_comment("There were %zu more such gaps.", input->gap_count - INPUT_GAPS_MAX);
	if (input->lost)
		print_comment("%" PRIu64 " events were lost, so some traffic may be missing.",
			      input->lost);
	if (watch->observations.portless_count)
		print_comment(
			"%zu connections were not TCP, UDP or SCTP. No rule with ports allows them.",
			watch->observations.portless_count);
}

static bool saw_any_pod(const struct cli *cli, const struct observations *observations)
{
	hash_for_each(const struct observed_peer, peer, &observations->peers) {
		if (policy_is_wanted(cli, peer))
			return true;
	}
	return false;
}

static int suggest(struct cli *cli, struct watch *watch, struct inventory *inventory)
{
	struct flow_input input = { .default_range = "all=totals",
				    .on_record = on_record,
				    .on_time = on_time,
				    .on_span = on_span,
				    .on_total = on_total,
				    .context = watch };
	int result = inventory_check_access(cli);

	if (!result)
		result = inventory_read_files(inventory, cli);
	if (!result)
		result = input_read(cli, &input);
	if (result)
		return result;
	/* A long watch is worth having with a gap, which the header then names. */
	if (input.unheard || (input.incomplete && !watch->followed))
		return fail(CLI_FAILED,
			    "policies from part of the cluster would deny the rest's traffic");
	if (cli->cluster && !cli_flag(cli, "workloads") && inventory_read_cluster(inventory, cli))
		return CLI_FAILED;
	if (observations_make_links(&watch->observations, &inventory->workloads))
		return fail(-ENOMEM, "out of memory");
	if (!saw_any_pod(cli, &watch->observations))
		return fail(CLI_FAILED, "no traffic of any pod was seen");
	print_header(cli, watch, &input);
	result = policies_print(cli, inventory);
	return !result && input.incomplete ? CLI_FAILED : result;
}

static int suggest_run(struct cli *cli)
{
	struct watch watch = {};
	struct inventory inventory = { .observations = &watch.observations };
	int result;

	watch.observations.by_name = cli_flag(cli, "names");
	if (cli_flag(cli, "names") && !cli_has_value(cli, "names", "cilium") &&
	    !cli_has_value(cli, "names", "cluster"))
		return cli_usage_error(cli, "--names takes cilium or cluster");
	result = suggest(cli, &watch, &inventory);
	observations_destroy(&watch.observations);
	inventory_destroy(&inventory);
	hash_clear(&watch.nodes, free);
	return result;
}

/* Any narrower filter would hide part of a pod's traffic, which its policy would then deny. */
static const struct cli_option options[] = {
	{ "namespace", 'n', "NS", "Write policies for this namespace; may be repeated" },
	{ "workloads", 0, "PATH",
	  "Read workloads from manifests, not the cluster; may be repeated" },
	{ "guess-selectors", 0, NULL,
	  "Select unread workloads by their pods' labels, which may match others" },
	{ "names", 0, "cilium|cluster",
	  "Allow the world by DNS name, in a CiliumNetworkPolicy or a ClusterNetworkPolicy" },
	QUERY_RANGES(INPUT_OPTION){ "input-file", 0, "FILE",
				    "Read exported flows, not an agent; - is standard input" },
	{},
};

static const char *const outputs[] = { "yaml", NULL };

const struct command suggest_command = {
	.name = "policy suggest",
	.summary = "Write NetworkPolicies that allow only the traffic seen",
	.details =
		"With no range, the agents' totals of the last day are used. With no namespace, all\n"
		"but kube-system get policies.\n\n"
		"  kubectl weft policy suggest -n shop --for 1h > policies.yaml",
	.options = options,
	.outputs = outputs,
	.run = suggest_run,
	.run_cluster = suggest_run,
};
