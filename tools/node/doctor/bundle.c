/*
 * The support archive. It holds only what is listed here: no credential, environment variable,
 * flow or packet, and no file but kernel settings.
 */
#include <string.h>

#include "lib/base/addr.h"
#include "lib/base/file.h"
#include "lib/linux/netlink.h"
#include "tools/node/doctor/doctor.h"

#define CALL_TIMEOUT_MS 30000

static const struct {
	const char *name;
	const char *target;
} agent_files[] = {
	{ "status.json", "/v1/status" },     { "config.json", "/v1/config" },
	{ "nodes.json", "/v1/nodes" },	     { "endpoints.json", "/v1/endpoints" },
	{ "services.json", "/v1/services" }, { "ipam.json", "/v1/ipam" },
	{ "metrics.txt", "/v1/metrics" },    { "weftd.log", "/v1/logs" },
};

static const char *const kernel_files[] = {
	"/proc/version",
	"/proc/sys/net/ipv4/ip_forward",
	"/proc/sys/net/ipv4/conf/all/rp_filter",
	"/proc/sys/net/ipv4/ip_local_port_range",
	"/proc/sys/net/ipv6/conf/all/forwarding",
	"/proc/sys/net/core/bpf_jit_enable",
	"/proc/net/dev",
	"/proc/net/snmp",
};

static void add_agent_files(struct archive *archive, const struct cli *cli)
{
	for (size_t i = 0; i < ARRAY_SIZE(agent_files); i++) {
		AUTO(free) struct http_reply *reply = NULL;
		int err = cli_try(cli, agent_files[i].target, NULL, CALL_TIMEOUT_MS, &reply);

		/* If the agent does not answer at all, doctor.json already says why. */
		if (err && !i)
			return;
		if (err)
			archive_add(archive, agent_files[i].name, strerror(-err),
				    strlen(strerror(-err)));
		else
			archive_add(archive, agent_files[i].name, reply->body, reply->size);
	}
}

static int print_link(const struct link_info *link, void *out)
{
	fprintf(out, "link %d %s kind %s mtu %u flags %#x master %d\n", link->ifindex, link->name,
		link->kind[0] ? link->kind : "-", link->mtu, link->flags, link->master);
	return 0;
}

static int print_address(const struct address_info *address, void *out)
{
	fprintf(out, "address %s/%u link %d flags %#x\n", addr_text(&address->prefix.addr),
		prefix_length(&address->prefix), address->ifindex, address->flags);
	return 0;
}

static int print_route(const struct route_info *route, void *out)
{
	fprintf(out, "route %s link %d via %s src %s table %u metric %u proto %u type %u\n",
		prefix_text(&route->dst), route->ifindex,
		addr_is_unset(&route->gateway) ? "-" : addr_text(&route->gateway),
		addr_is_unset(&route->source) ? "-" : addr_text(&route->source), route->table,
		route->metric, route->protocol, route->type);
	return 0;
}

static int print_neighbour(const struct neighbour_info *neighbour, void *out)
{
	fprintf(out, "neighbour %s link %d mac %s state %#x\n", addr_text(&neighbour->addr),
		neighbour->ifindex, mac_text(neighbour->mac), neighbour->state);
	return 0;
}

static void print_host(FILE *out)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	int err = netlink_open(&netlink, NETLINK_ROUTE);

	if (!err)
		err = link_each(netlink, print_link, out);
	if (!err)
		err = address_each(netlink, print_address, out);
	if (!err)
		err = route_each(netlink, print_route, out);
	if (!err)
		err = neighbour_each(netlink, print_neighbour, out);
	if (err)
		fprintf(out, "netlink: %s\n", strerror(-err));

	for (size_t i = 0; i < ARRAY_SIZE(kernel_files); i++) {
		AUTO(free) char *text = NULL;

		err = file_read(kernel_files[i], 1 << 20, &text, NULL);
		fprintf(out, "\n%s:\n%s", kernel_files[i], err ? strerror(-err) : text);
	}
}

static void add_host_file(struct archive *archive)
{
	AUTO(free) char *text = NULL;
	size_t size;
	FILE *out = open_memstream(&text, &size);

	if (!out)
		return;
	print_host(out);
	if (fclose(out) == 0)
		archive_add(archive, "host.txt", text, size);
}

int bundle_write(const struct cli *cli, const cJSON *report)
{
	struct archive archive;
	int error = archive_open(&archive, cli);

	if (error)
		return error;
	archive_add_json(&archive, "doctor.json", report);
	add_host_file(&archive);
	add_agent_files(&archive, cli);
	return archive_close(&archive);
}
