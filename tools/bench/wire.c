/* Attaches wire.bpf.c in the fabric, and prints the id of the map that holds its time. */
#include "tools/bench/wire.h"

#include <bpf/bpf.h>
#include <err.h>
#include <net/if.h>
#include <netinet/ether.h>
#include <stdio.h>

#include "wire.skel.h"

static __u32 link_index(const char *name)
{
	__u32 ifindex = if_nametoindex(name);

	if (!ifindex)
		err(1, "%s", name);
	return ifindex;
}

static void read_mac(const char *text, __u8 *out)
{
	if (!ether_aton_r(text, (struct ether_addr *)out))
		errx(2, "%s: expected a MAC", text);
}

static void attach(const struct bpf_program *program, __u32 ifindex)
{
	LIBBPF_OPTS(bpf_tc_hook, hook, .ifindex = (int)ifindex, .attach_point = BPF_TC_INGRESS);
	LIBBPF_OPTS(bpf_tc_opts, filter, .prog_fd = bpf_program__fd(program));

	if (bpf_tc_hook_create(&hook) || bpf_tc_attach(&hook, &filter))
		err(1, "attach %s", bpf_program__name(program));
}

int main(int argc, char **argv)
{
	struct wire_bpf *wire = wire_bpf__open();
	struct bpf_map_info info = {};
	__u32 size = sizeof(info);

	if (argc != 8)
		errx(2, "usage: weft-wire FALLBACK ITS_PEER GATEWAY_MAC PORT NIC_MAC PORT NIC_MAC");
	if (!wire)
		err(1, "open the programs");
	wire->rodata->fallback = link_index(argv[1]);
	for (int i = 0; i < 2; i++) {
		struct wire_end *end = &wire->rodata->ends[i];

		end->port = link_index(argv[4 + 2 * i]);
		read_mac(argv[5 + 2 * i], end->macs);
		read_mac(argv[3], end->macs + ETH_ALEN);
	}
	if (wire_bpf__load(wire) ||
	    bpf_obj_get_info_by_fd(bpf_map__fd(wire->maps.bss), &info, &size))
		err(1, "load the programs");
	attach(wire->progs.wire_from_fallback, link_index(argv[2]));
	for (int i = 0; i < 2; i++)
		attach(wire->progs.wire_from_node, wire->rodata->ends[i].port);
	printf("%u\n", info.id);
	wire_bpf__destroy(wire);
	return 0;
}
