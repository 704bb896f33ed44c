/*
 * weft capture: a pod's packets as pcap. The agent only makes the dataplane deliver them through
 * the host end of the pod's veth. This process reads them there, so a flood costs the agent
 * nothing.
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <poll.h>
#include <signal.h>
#include <string.h>

#include "tools/cli/core/cli.h"

#define SNAP_LENGTH_MAX 262144
#define SOCKET_BUFFER (32 << 20)
#define RENEW_MS 1000
#define PCAP_MAGIC_NANOSECONDS 0xa1b23c4d
#define PCAP_ETHERNET 1

struct pcap_header {
	uint32_t magic;
	uint16_t major, minor;
	uint32_t unused[2];
	uint32_t snap_length;
	uint32_t link_type;
};

struct pcap_record {
	uint32_t seconds, nanoseconds;
	uint32_t captured, length;
};

struct capture {
	struct cli *cli;
	cJSON *request;
	int socket;
	FILE *out;
	uint8_t *packet;
	int64_t snap_length, limit, count;
	uint64_t duration_ms;
	bool renewal_failed;
};

static volatile sig_atomic_t interrupted;

static void on_signal(int number)
{
	interrupted = true;
}

static int open_socket(struct capture *capture, int ifindex)
{
	const struct sockaddr_ll link = { .sll_family = AF_PACKET,
					  .sll_protocol = htons(ETH_P_ALL),
					  .sll_ifindex = ifindex };
	const int on = 1, size = SOCKET_BUFFER;

	/* With no protocol it receives nothing, from any link, until it is bound. */
	capture->socket = socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (capture->socket < 0)
		return fail_errno(-errno, "cannot open a packet socket, which needs CAP_NET_RAW");
	if (setsockopt(capture->socket, SOL_SOCKET, SO_RCVBUFFORCE, &size, sizeof(size)))
		setsockopt(capture->socket, SOL_SOCKET, SO_RCVBUF, &size, sizeof(size));
	if (setsockopt(capture->socket, SOL_SOCKET, SO_TIMESTAMPNS, &on, sizeof(on)) ||
	    bind(capture->socket, (const struct sockaddr *)&link, sizeof(link)))
		return fail_errno(-errno,
				  "cannot listen on the pod's link from this network namespace");
	return 0;
}

static int open_output(struct capture *capture)
{
	const struct pcap_header header = { .magic = PCAP_MAGIC_NANOSECONDS,
					    .major = 2,
					    .minor = 4,
					    .snap_length = capture->snap_length,
					    .link_type = PCAP_ETHERNET };
	const char *path = cli_value(capture->cli, "write") ?: "-";
	AUTO(close)
	int fd = strcmp(path, "-") == 0
			 ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)
			 : open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

	if (fd < 0 || !(capture->out = fdopen(fd, "w")))
		return fail_errno(-errno, "cannot write %s", path);
	take_fd(&fd);
	fwrite(&header, sizeof(header), 1, capture->out);
	return 0;
}

/* Returns 0, or -EAGAIN when there is no packet. */
static int copy_packet(struct capture *capture)
{
	union {
		struct cmsghdr align;
		char bytes[CMSG_SPACE(sizeof(struct timespec))];
	} control;
	struct msghdr message = {
		.msg_iov = &(struct iovec){ capture->packet, capture->snap_length },
		.msg_iovlen = 1,
		.msg_control = &control,
		.msg_controllen = sizeof(control),
	};
	ssize_t length = recvmsg(capture->socket, &message, MSG_TRUNC);
	struct timespec time = {};
	struct pcap_record record;

	if (length < 0)
		return -errno;
	if (CMSG_FIRSTHDR(&message))
		memcpy(&time, CMSG_DATA(&control.align), sizeof(time));
	record =
		(struct pcap_record){ time.tv_sec, time.tv_nsec,
				      length < capture->snap_length ? length : capture->snap_length,
				      length };
	fwrite(&record, sizeof(record), 1, capture->out);
	fwrite(capture->packet, record.captured, 1, capture->out);
	capture->count++;
	return 0;
}

/* Renews the lease, without which the agent stops the capture. */
static void renew(struct capture *capture)
{
	AUTO(free) struct http_reply *reply = NULL;
	bool failed = cli_try(capture->cli, "/v1/captures", capture->request, RENEW_MS, &reply);

	if (failed && !capture->renewal_failed && !interrupted)
		log_warn("the agent does not answer; packets to the pod may be missed");
	capture->renewal_failed = failed;
}

static int copy_packets(struct capture *capture)
{
	uint64_t renewed_ms = monotonic_ms(), end_ms = renewed_ms + capture->duration_ms;
	struct pollfd readable = { .fd = capture->socket, .events = POLLIN };

	for (int error; capture->count < capture->limit;) {
		uint64_t now_ms = monotonic_ms();
		bool ending = interrupted || (capture->duration_ms && now_ms >= end_ms);

		if (now_ms - renewed_ms >= RENEW_MS) {
			if (ending)
				break;
			renewed_ms = now_ms;
			renew(capture);
		}
		error = copy_packet(capture);
		if (error == -ENETDOWN) {
			log_warn("the pod's link has gone");
			interrupted = true;
			continue;
		}
		if (error && error != -EAGAIN && error != -EINTR)
			return fail_errno(error, "cannot capture");
		if (error && ending)
			break;
		if ((error && fflush(capture->out)) || ferror(capture->out))
			break;
		if (error)
			poll(&readable, 1, 100);
	}
	if ((fflush(capture->out) || ferror(capture->out)) && errno != EPIPE)
		return fail_errno(-errno, "cannot write the capture");
	return 0;
}

static int run_capture(struct capture *capture)
{
	const struct sigaction action = { .sa_handler = on_signal,
					  .sa_flags = SA_RESTART | SA_RESETHAND };
	AUTO(cJSON_Delete) cJSON *reply = NULL;
	struct tpacket_stats stats = {};
	socklen_t size = sizeof(stats);
	int error = cli_call(capture->cli, "/v1/captures", capture->request, &reply);

	if (!error)
		error = open_socket(capture, (int)json_number(reply, "ifindex", -1));
	if (!error)
		error = open_output(capture);
	if (error)
		return error;
	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);
	signal(SIGPIPE, SIG_IGN);
	log_info("capturing %s on %s", json_string(reply, "pod", "?"),
		 json_string(reply, "interface", "?"));
	error = copy_packets(capture);
	getsockopt(capture->socket, SOL_PACKET, PACKET_STATISTICS, &stats, &size);
	log_info("%" PRId64 " packets captured, %u lost", capture->count, stats.tp_drops);
	return error;
}

static int capture_run(struct cli *cli)
{
	AUTO(cJSON_Delete) cJSON *request = cJSON_CreateObject();
	AUTO(free) uint8_t *packet = malloc(SNAP_LENGTH_MAX);
	const char *span = cli_value(cli, "for"), *path = cli_value(cli, "write") ?: "-";
	struct capture capture = { .cli = cli,
				   .request = request,
				   .socket = -1,
				   .packet = packet,
				   .snap_length = SNAP_LENGTH_MAX,
				   .limit = INT64_MAX };
	int result;

	if (cli_int(cli, "count", 1, INT64_MAX, &capture.limit) ||
	    cli_int(cli, "snap-length", ETH_HLEN, SNAP_LENGTH_MAX, &capture.snap_length))
		return CLI_USAGE;
	if (span && (text_parse_duration(span, &capture.duration_ms) || !capture.duration_ms))
		return cli_usage_error(cli, "--for: expected a duration such as 30s, not \"%s\"",
				       span);
	if (strcmp(path, "-") == 0 && isatty(STDOUT_FILENO))
		return cli_usage_error(
			cli, "pcap is binary: give --write FILE, or pipe it to tcpdump -r -");
	if (!packet || !cJSON_AddStringToObject(request, "pod", cli->args[0]))
		return fail(-ENOMEM, "out of memory");
	result = run_capture(&capture);
	if (capture.out)
		fclose(capture.out);
	auto_close(&capture.socket);
	return result;
}

static const struct cli_option options[] = {
	{ "write", 'w', "FILE", "Write here, and not to standard output" },
	{ "count", 'c', "N", "Stop after this many packets" },
	{ "for", 0, "DURATION", "Stop after this long" },
	{ "snap-length", 's', "BYTES", "Keep only the start of each packet" },
	{},
};

static const char *const outputs[] = { "pcap", NULL };

const struct command capture_command = {
	.name = "capture",
	.summary = "Write the packets of a pod on this node as pcap",
	.usage = "NAMESPACE/POD",
	.details = "Packets are as the pod sends and receives them.\n\n"
		   "  weft capture shop/cart | tcpdump -nr - port 53",
	.options = options,
	.outputs = outputs,
	.min_args = 1,
	.max_args = 1,
	.run = capture_run,
};
