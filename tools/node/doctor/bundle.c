/*
 * The support archive. It holds only what is listed here: no credential, environment variable,
 * flow or packet, and no file but kernel settings.
 */
#include <fcntl.h>
#include <string.h>
#include <tar.h>
#include <zlib.h>

#include "lib/base/addr.h"
#include "lib/base/file.h"
#include "lib/linux/netlink.h"
#include "tools/node/doctor/doctor.h"

#define BLOCK_SIZE 512
#define CALL_TIMEOUT_MS 30000

/* ustar's layout, as far as it is used. */
struct tar_header {
	char name[100], mode[8], uid[8], gid[8], size[12], mtime[12], checksum[8];
	char type, link[100], magic[6], version[2];
	char unused[247];
};
_Static_assert(sizeof(struct tar_header) == BLOCK_SIZE, "a header is one block");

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

static const char zeroes[2 * BLOCK_SIZE];

/* zlib remembers a failure, and reports it when the archive is closed. */
static void add_file(gzFile archive, const char *name, const char *data, size_t size)
{
	struct tar_header header = { .mode = "0000600",
				     .uid = "0000000",
				     .gid = "0000000",
				     .type = REGTYPE,
				     .magic = TMAGIC,
				     .version = { '0', '0' } };
	unsigned int sum = 0;

	snprintf(header.name, sizeof(header.name), "weft-bundle/%s", name);
	snprintf(header.size, sizeof(header.size), "%011o", (unsigned int)size);
	snprintf(header.mtime, sizeof(header.mtime), "%011o", (unsigned int)time(NULL));
	memset(header.checksum, ' ', sizeof(header.checksum));
	for (size_t i = 0; i < sizeof(header); i++)
		sum += ((const unsigned char *)&header)[i];
	snprintf(header.checksum, sizeof(header.checksum), "%06o", sum & 0777777);

	gzwrite(archive, &header, sizeof(header));
	gzwrite(archive, data, (unsigned int)size);
	gzwrite(archive, zeroes, (unsigned int)(-size % BLOCK_SIZE));
}

static void add_agent_files(gzFile archive, const struct cli *cli)
{
	for (size_t i = 0; i < ARRAY_SIZE(agent_files); i++) {
		AUTO(free) struct http_reply *reply = NULL;
		int err = cli_try(cli, agent_files[i].target, NULL, CALL_TIMEOUT_MS, &reply);

		/* If the agent does not answer at all, doctor.json already says why. */
		if (err && !i)
			return;
		if (err)
			add_file(archive, agent_files[i].name, strerror(-err),
				 strlen(strerror(-err)));
		else
			add_file(archive, agent_files[i].name, reply->body, reply->size);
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

static void add_host_file(gzFile archive)
{
	AUTO(free) char *text = NULL;
	size_t size;
	FILE *out = open_memstream(&text, &size);

	if (!out)
		return;
	print_host(out);
	if (fclose(out) == 0)
		add_file(archive, "host.txt", text, size);
}

int bundle_write(const struct cli *cli, const char *path, const cJSON *report)
{
	AUTO(free) char *text = cJSON_Print(report);
	bool to_stdout = strcmp(path, "-") == 0;
	AUTO(close) int fd = -1;
	gzFile archive;

	if (to_stdout && isatty(STDOUT_FILENO))
		return fail(-EINVAL, "the archive is binary: redirect standard output");
	fd = to_stdout ? dup(STDOUT_FILENO)
		       : open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (fd < 0)
		return fail_errno(-errno, "cannot create %s", path);
	archive = text ? gzdopen(fd, "wb") : NULL;
	if (!archive)
		return fail(-ENOMEM, "out of memory");
	take_fd(&fd);

	add_file(archive, "doctor.json", text, strlen(text));
	add_host_file(archive);
	add_agent_files(archive, cli);
	gzwrite(archive, zeroes, sizeof(zeroes));
	if (gzclose(archive) != Z_OK)
		return fail_errno(-(errno ?: EIO), "cannot write %s", path);

	if (!to_stdout)
		cli_print_line("%s", path);
	return 0;
}
