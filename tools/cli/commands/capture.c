/*
 * kubectl weft capture: runs tools/node/capture.c in the agent's pod, and writes the file here. It
 * never uses a reader's pod, which could not capture.
 */
#include "tools/cli/commands/capture.h"

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>

#include "tools/cli/cluster/cluster.h"

#define ETHERNET_HEADER_SIZE 14

struct download {
	const struct cli *cli;
	FILE *out; /* not opened before the capture begins, so that a refusal destroys no file */
	int64_t count;
};

int capture_read_limits(const struct cli *cli, struct capture_limits *out)
{
	const char *span = cli_value(cli, "for"), *path = cli_value(cli, "write") ?: "-";

	*out = (struct capture_limits){ .snap_length = SNAP_LENGTH_MAX, .count = INT64_MAX };
	if (cli_int(cli, "count", 1, INT64_MAX, &out->count) ||
	    cli_int(cli, "snap-length", ETHERNET_HEADER_SIZE, SNAP_LENGTH_MAX, &out->snap_length))
		return CLI_USAGE;
	if (span && (text_parse_duration(span, &out->duration_ms) || !out->duration_ms))
		return cli_usage_error(cli, "--for: expected a duration such as 30s, not \"%s\"",
				       span);
	if (strcmp(path, "-") == 0 && isatty(STDOUT_FILENO))
		return cli_usage_error(
			cli, "pcap is binary: give --write FILE, or pipe it to tcpdump -r -");
	return 0;
}

int capture_open_output(const struct cli *cli, FILE **out)
{
	const char *path = cli_value(cli, "write") ?: "-";
	AUTO(close)
	int fd = strcmp(path, "-") == 0
			 ? dup(STDOUT_FILENO)
			 : open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

	if (fd < 0 || !(*out = fdopen(fd, "wb")))
		return fail_errno(-errno, "cannot write %s", path);
	take_fd(&fd);
	return 0;
}

static void move_bytes(struct evbuffer *from, FILE *to, size_t size)
{
	fwrite(evbuffer_pullup(from, (ev_ssize_t)size), 1, size, to);
	evbuffer_drain(from, size);
}

/* Only whole records are written, so the file can be read however the capture ends. */
static int write_packets(struct remote_node *node, void *context)
{
	struct download *download = context;
	struct pcap_record record;

	cluster_copy_messages(node);
	if (!download->out) {
		if (evbuffer_get_length(node->out) < sizeof(struct pcap_header))
			return 0;
		if (capture_open_output(download->cli, &download->out))
			return -EIO;
		move_bytes(node->out, download->out, sizeof(struct pcap_header));
	}
	while (evbuffer_copyout(node->out, &record, sizeof(record)) == sizeof(record)) {
		if (record.captured > SNAP_LENGTH_MAX)
			return fail(-EPROTO, "%s sent something that is not pcap", node->name);
		if (evbuffer_get_length(node->out) < sizeof(record) + record.captured)
			break;
		move_bytes(node->out, download->out, sizeof(record) + record.captured);
		download->count++;
	}
	if (fflush(download->out) || ferror(download->out))
		return fail_errno(-(errno ?: EIO), "cannot write the capture");
	return 0;
}

static void on_signal(evutil_socket_t number, short what, void *remote)
{
	remote_stop(remote, -EINTR);
}

static int download_from(struct remote_node *node)
{
	struct remote *remote = node->remote;
	struct event *interrupt = evsignal_new(remote->base, SIGINT, on_signal, remote);
	struct download download = { .cli = remote->cli };
	int result;

	remote_add_argument(remote, "capture");
	remote_add_argument(remote, "--end-with-input");
	cluster_add_options(remote, "write");
	remote->silence_ms = 0;
	remote->on_progress = write_packets;
	remote->context = &download;
	result = interrupt && !event_add(interrupt, NULL) ? remote_exec_on(node)
							  : fail(-ENOMEM, "out of memory");
	if (interrupt)
		event_free(interrupt);
	if (download.out && fclose(download.out) && !result)
		return fail_errno(-errno, "cannot write the capture");
	if (result == -EINTR) {
		log_info("%" PRId64 " packets captured", download.count);
		return CLI_OK;
	}
	if (result)
		return result;
	if (node->exit_status == CLI_OK || node->exit_status == CLI_FAILED ||
	    node->exit_status == CLI_USAGE)
		return node->exit_status;
	if (!download.out)
		return fail(CLI_FAILED, "cannot capture on %s: %s", node->name,
			    remote_failure(node));
	return fail(CLI_FAILED, "the capture on %s was cut off after %" PRId64 " packets: %s",
		    node->name, download.count, remote_failure(node));
}

static int capture_run_cluster(struct cli *cli)
{
	AUTO(remote_close) struct remote *remote = NULL;
	struct capture_limits limits;
	struct parse_error error;
	struct remote_node *node;
	int result = capture_read_limits(cli, &limits);

	if (!result)
		result = remote_open(&remote, cli, false);
	if (result)
		return result;
	node = remote->nodes[0];
	if (!cli_flag(cli, "node") || remote->count > 1)
		result = cluster_find_pod(remote, cli->args[0], &node, &error);
	if (result)
		return fail(result == -EINVAL ? CLI_USAGE : CLI_FAILED, "cannot capture %s: %s",
			    cli->args[0], error.message);
	return download_from(node);
}

static const struct cli_option options[] = {
	{ "write", 'w', "FILE", "Write here, and not to standard output" },
	{ "count", 'c', "N", "Stop after this many packets" },
	{ "for", 0, "DURATION", "Stop after this long" },
	{ "snap-length", 's', "BYTES", "Keep only the start of each packet" },
	{ "end-with-input", 0, NULL, "On a node: stop when a pipe on standard input ends" },
	{},
};

static const char *const outputs[] = { "pcap", NULL };

const struct command capture_command = {
	.name = "capture",
	.summary = "Write the packets of a pod as pcap",
	.usage = "NAMESPACE/POD",
	.details = "Packets are as the pod sends and receives them.\n\n"
		   "  kubectl weft capture shop/cart | tcpdump -nr - port 53",
	.options = options,
	.outputs = outputs,
	.min_args = 1,
	.max_args = 1,
	.run_cluster = capture_run_cluster,
};
