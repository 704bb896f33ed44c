/*
 * weft capture: a pod's packets as pcap. The agent only makes the dataplane deliver them through
 * the host end of the pod's veth. This process reads them there, so a flood costs the agent
 * nothing.
 */
#include "tools/node/capture.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <poll.h>
#include <signal.h>
#include <string.h>

#include "tools/cli/commands/capture.h"
#include "tools/node/relay.h"

#define SOCKET_BUFFER (32 << 20)
#define RENEW_MS 1000
#define PCAP_MAGIC_NANOSECONDS 0xa1b23c4d
#define PCAP_ETHERNET 1

struct capture {
	struct cli *cli;
	cJSON *request;
	int socket;
	FILE *out;
	uint8_t *packet;
	struct capture_limits limits;
	int64_t count;
	uint64_t lost;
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
					    .snap_length = capture->limits.snap_length,
					    .link_type = PCAP_ETHERNET };
	int error = capture_open_output(capture->cli, &capture->out);

	if (error)
		return error;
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
		.msg_iov = &(struct iovec){ capture->packet, capture->limits.snap_length },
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
	record = (struct pcap_record){
		time.tv_sec, time.tv_nsec,
		length < capture->limits.snap_length ? length : capture->limits.snap_length, length
	};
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

/* Losses are told as they happen, because an interrupted kubectl weft hears nothing of the end. */
static void count_losses(struct capture *capture)
{
	struct tpacket_stats stats = {};
	socklen_t size = sizeof(stats);

	getsockopt(capture->socket, SOL_PACKET, PACKET_STATISTICS, &stats, &size);
	capture->lost += stats.tp_drops;
	if (stats.tp_drops)
		log_warn(
			"%u packets were lost, because they came faster than they could be written",
			stats.tp_drops);
}

static int copy_packets(struct capture *capture)
{
	uint64_t renewed_ms = monotonic_ms(), end_ms = renewed_ms + capture->limits.duration_ms;
	struct pollfd readable = { .fd = capture->socket, .events = POLLIN };

	for (int error; capture->count < capture->limits.count;) {
		uint64_t now_ms = monotonic_ms();
		bool ending = interrupted || (capture->limits.duration_ms && now_ms >= end_ms);

		if (now_ms - renewed_ms >= RENEW_MS) {
			if (ending)
				break;
			renewed_ms = now_ms;
			renew(capture);
			count_losses(capture);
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
	count_losses(capture);
	log_info("%" PRId64 " packets captured, %" PRIu64 " lost", capture->count, capture->lost);
	return error;
}

int capture_run(struct cli *cli)
{
	AUTO(cJSON_Delete) cJSON *request = cJSON_CreateObject();
	AUTO(free) uint8_t *packet = malloc(SNAP_LENGTH_MAX);
	struct capture capture = { .cli = cli, .request = request, .socket = -1, .packet = packet };
	int result;

	if (capture_read_limits(cli, &capture.limits))
		return CLI_USAGE;
	if (cli_flag(cli, "end-with-input") && !end_with_input())
		return fail(CLI_FAILED, "standard input has ended");
	if (!packet || !cJSON_AddStringToObject(request, "pod", cli->args[0]))
		return fail(-ENOMEM, "out of memory");
	result = run_capture(&capture);
	if (capture.out)
		fclose(capture.out);
	auto_close(&capture.socket);
	return result;
}
