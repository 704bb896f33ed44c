/*
 * The benchmarks' packet generator. It sends into one veth, whose far end relays bare buffers to a
 * node, as a NIC would deliver them. What comes back is dropped in the form in which it comes.
 */
#include <err.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "flood.skel.h"
#include "lib/base/text.h"
#include "lib/base/util.h"

#define FRAME_SIZE 64
#define FRAMES 256
#define WARM_UP_MS 10
#define DURATION_MAX_MS 3600000

static struct mmsghdr messages[FRAMES];

static int link_index(const char *name)
{
	int ifindex = (int)if_nametoindex(name);

	if (!ifindex)
		err(1, "%s", name);
	return ifindex;
}

static void read_frames(const char *path)
{
	static char data[FRAMES][FRAME_SIZE];
	static struct iovec parts[FRAMES];
	FILE *file = fopen(path, "re");

	if (!file || fread(data, FRAME_SIZE, FRAMES, file) != FRAMES || fclose(file))
		errx(1, "%s: expected %d frames of %d bytes", path, FRAMES, FRAME_SIZE);
	for (size_t i = 0; i < FRAMES; i++) {
		parts[i] = (struct iovec){ data[i], FRAME_SIZE };
		messages[i].msg_hdr = (struct msghdr){ .msg_iov = &parts[i], .msg_iovlen = 1 };
	}
}

static unsigned long long send_for(int fd, uint64_t duration_ms)
{
	uint64_t end = monotonic_ms() + duration_ms, total = 0;

	do {
		int sent = sendmmsg(fd, messages, FRAMES, 0);

		if (sent < 0)
			err(1, "send");
		total += sent;
	} while (monotonic_ms() < end);
	return total;
}

static void measure(const struct flood_bpf *flood, const char *link, uint64_t duration_ms)
{
	struct sockaddr_ll local = { .sll_family = AF_PACKET, .sll_ifindex = link_index(link) };
	AUTO(close) int fd = socket(AF_PACKET, SOCK_RAW, 0);
	unsigned long long warm_up, work, before;

	if (fd < 0 || bind(fd, (struct sockaddr *)&local, sizeof(local)))
		err(1, "packet socket on %s", link);
	warm_up = send_for(fd, WARM_UP_MS);
	before = clock_ns(CLOCK_PROCESS_CPUTIME_ID);
	work = send_for(fd, duration_ms);
	printf("{\"work\": %llu, \"warmUp\": %llu, \"returned\": %llu, \"cpuNs\": %llu}\n", work,
	       warm_up, flood->bss->returned, clock_ns(CLOCK_PROCESS_CPUTIME_ID) - before);
}

/* It stays until the program ends. */
static void attach_xdp(const struct bpf_program *program, struct bpf_link **link, int ifindex)
{
	*link = bpf_program__attach_xdp(program, ifindex);
	if (!*link)
		err(1, "attach %s", bpf_program__name(program));
}

int main(int argc, char **argv)
{
	LIBBPF_OPTS(bpf_tc_hook, hook, .attach_point = BPF_TC_INGRESS);
	LIBBPF_OPTS(bpf_tc_opts, filter);
	struct flood_bpf *flood;
	int64_t duration_ms;
	const char *sink;

	if (argc != 7 || text_parse_int(argv[2], 1, DURATION_MAX_MS, &duration_ms))
		errx(2, "usage: weft-flood FILE MS LINK ITS_PEER PORT tc|xdp|relay");
	read_frames(argv[1]);
	flood = flood_bpf__open_and_load();
	if (!flood)
		err(1, "load the programs");
	flood->bss->ifindex = hook.ifindex = link_index(argv[5]);
	filter.prog_fd = bpf_program__fd(flood->progs.flood_sink_tc);

	sink = argv[6];
	attach_xdp(strcmp(sink, "relay") == 0 ? flood->progs.flood_sink_xdp
					      : flood->progs.flood_relay,
		   &flood->links.flood_relay, link_index(argv[4]));
	if (strcmp(sink, "xdp") == 0)
		attach_xdp(flood->progs.flood_sink_xdp, &flood->links.flood_sink_xdp, hook.ifindex);
	if (bpf_tc_hook_create(&hook) || bpf_tc_attach(&hook, &filter))
		err(1, "attach the tc sink");

	measure(flood, argv[3], duration_ms);
	hook.attach_point |= BPF_TC_EGRESS;
	if (bpf_tc_hook_destroy(&hook))
		err(1, "remove the tc sink");
	flood_bpf__destroy(flood);
	return 0;
}
