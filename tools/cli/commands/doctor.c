/* weft doctor, as far as kubectl weft must know it. The checks are in tools/node/doctor. */
#include "tools/cli/cluster/cluster.h"

/* An archive would be written inside the agent's pod, where the user does not expect it. */
static int doctor_run_cluster(struct cli *cli)
{
	if (cli_flag(cli, "bundle"))
		return cli_usage_error(cli, CLI_ONLY_ON_A_NODE);
	return cluster_forward(cli);
}

static const struct cli_option options[] = {
	{ "preflight", 0, NULL, "Try this kernel: load every program, and attach none" },
	{ "bundle", 0, NULL, "Write a support archive to FILE (- for standard output)" },
	{},
};

const struct command doctor_command = {
	.name = "doctor",
	.summary = "Check this node, and say what to do about each failure",
	.usage = "[FILE]",
	.details =
		"The exit status is 1 if a check failed; with --bundle, if no archive was written.\n"
		"--preflight needs no agent and changes nothing, so it is safe under another CNI.",
	.options = options,
	.max_args = 1,
	.run_cluster = doctor_run_cluster,
};
