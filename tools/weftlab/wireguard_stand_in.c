/*
 * Stands in for the kernel's WireGuard on a machine that has none. The lab preloads it into weftd,
 * where it answers libmnl's WireGuard requests as the kernel would, from wireguard-go. So the agent
 * runs the same code as on a real node. With WEFT_NO_WIREGUARD set it is a kernel without the
 * module.
 */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <libmnl/libmnl.h>
#include <linux/genetlink.h>
#include <linux/rtnetlink.h>
#include <linux/time_types.h>
#include <linux/wireguard.h>
#include <net/if.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>

#include "lib/base/util.h"

#define NODE_SHELL "/run/wireguard/shell"
#define FAMILY 0x3ff
#define MESSAGE_SIZE 1024
#define WAIT_TRIES 500
#define WAIT_US 10000

DEFINE_AUTO(FILE *, fclose)

/* The messages that the caller has yet to receive. */
static _Thread_local struct {
	char *bytes;
	size_t size, read;
	FILE *stream;
} reply;

__attribute__((constructor)) static void spare_children(void)
{
	unsetenv("LD_PRELOAD");
}

static const struct nlattr *find(const void *start, size_t size, uint16_t type)
{
	const struct nlattr *attr;

	mnl_attr_for_each_payload(start, size)
		if (mnl_attr_get_type(attr) == type)
			return attr;
	return NULL;
}

static const struct nlattr *find_nested(const struct nlattr *nest, uint16_t type)
{
	return nest ? find(mnl_attr_get_payload(nest), mnl_attr_get_payload_len(nest), type) : NULL;
}

static const struct nlattr *find_top(const struct nlmsghdr *message, size_t header, uint16_t type)
{
	return find(mnl_nlmsg_get_payload_offset(message, header),
		    mnl_nlmsg_get_payload_len(message) - header, type);
}

static bool is_wireguard(const struct nlattr *name)
{
	return name && strcmp(mnl_attr_get_str(name), WG_GENL_NAME) == 0;
}

static struct nlmsghdr *begin(char *buffer, const struct nlmsghdr *request)
{
	struct nlmsghdr *message = mnl_nlmsg_put_header(buffer);

	message->nlmsg_type = request->nlmsg_type;
	message->nlmsg_seq = request->nlmsg_seq;
	mnl_nlmsg_put_extra_header(message, GENL_HDRLEN);
	return message;
}

static void queue(const struct nlmsghdr *message)
{
	fwrite(message, message->nlmsg_len, 1, reply.stream);
}

/* Sends a request of wireguard-go's text protocol, and returns the stream of its answer. */
static FILE *ask(const char *device, const char *request)
{
	AUTO(close) int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	snprintf(address.sun_path, sizeof(address.sun_path), "/run/wireguard/%s.sock", device);
	if (connect(fd, (struct sockaddr *)&address, sizeof(address)) ||
	    send(fd, request, strlen(request), MSG_NOSIGNAL) < 0)
		return NULL;
	return fdopen(take_fd(&fd), "r");
}

/* wireguard-go has a port once it has seen its link come up. */
static bool is_listening(const char *device)
{
	AUTO(fclose) FILE *answer = ask(device, "get=1\n\n");
	char line[128];

	while (answer && fgets(line, sizeof(line), answer) && line[0] != '\n')
		if (strncmp(line, "listen_port=", strlen("listen_port=")) == 0)
			return true;
	return false;
}

/* An agent's container has no shell, so there the lab has one on the node read a pipe. */
static int run_on_node(const char *command)
{
	AUTO(fclose) FILE *shell = fopen(NODE_SHELL, "r+e");

	if (!shell)
		return system(command); /* NOLINT(cert-env33-c) */
	return fprintf(shell, "sh -c '%s'\n", command) < 0;
}

/* The process leaves the agent's cgroup, because a kernel device would outlive the agent. */
static int create_device(const char *name)
{
	char command[512];

	if (getenv("WEFT_NO_WIREGUARD"))
		return -EOPNOTSUPP;
	for (int i = 0; i < WAIT_TRIES && is_listening(name); i++)
		usleep(WAIT_US);
	snprintf(
		command, sizeof(command),
		"mkdir -p /sys/fs/cgroup/wireguard && echo 0 >/sys/fs/cgroup/wireguard/cgroup.procs &&"
		" setsid wireguard-go %s >/dev/null 2>&1 && ip link set %s addrgenmode none up",
		name, name);
	if (run_on_node(command))
		return -EIO;
	for (int i = 0; i < WAIT_TRIES && !is_listening(name); i++)
		usleep(WAIT_US);
	return 0;
}

static void print_key(FILE *out, const char *name, const struct nlattr *key)
{
	fprintf(out, "%s=", name);
	for (size_t i = 0; i < WG_KEY_LEN; i++)
		fprintf(out, "%02x", ((const uint8_t *)mnl_attr_get_payload(key))[i]);
	fputc('\n', out);
}

static void print_peer(FILE *out, const struct nlattr *peer)
{
	const struct nlattr *attr, *item;

	print_key(out, "public_key", find_nested(peer, WGPEER_A_PUBLIC_KEY));
	attr = find_nested(peer, WGPEER_A_FLAGS);
	if (attr && mnl_attr_get_u32(attr) & WGPEER_F_REMOVE_ME)
		fputs("remove=true\n", out);
	if (attr && mnl_attr_get_u32(attr) & WGPEER_F_REPLACE_ALLOWEDIPS)
		fputs("replace_allowed_ips=true\n", out);
	if ((attr = find_nested(peer, WGPEER_A_ENDPOINT))) {
		const struct sockaddr_in *to = mnl_attr_get_payload(attr);

		fprintf(out, "endpoint=%s:%u\n", inet_ntoa(to->sin_addr), ntohs(to->sin_port));
	}
	if ((attr = find_nested(peer, WGPEER_A_PERSISTENT_KEEPALIVE_INTERVAL)))
		fprintf(out, "persistent_keepalive_interval=%u\n", mnl_attr_get_u16(attr));
	if (!(attr = find_nested(peer, WGPEER_A_ALLOWEDIPS)))
		return;
	mnl_attr_for_each_nested(item, attr)
		fprintf(out, "allowed_ip=%s/%u\n",
			inet_ntoa((struct in_addr){
				mnl_attr_get_u32(find_nested(item, WGALLOWEDIP_A_IPADDR)) }),
			mnl_attr_get_u8(find_nested(item, WGALLOWEDIP_A_CIDR_MASK)));
}

static int set_device(const char *device, const struct nlmsghdr *request)
{
	AUTO(fclose) FILE *answer = NULL;
	const struct nlattr *attr, *peer;
	AUTO(free) char *text = NULL;
	char line[128];
	size_t size;
	FILE *out = open_memstream(&text, &size);

	fputs("set=1\n", out);
	if ((attr = find_top(request, GENL_HDRLEN, WGDEVICE_A_PRIVATE_KEY)))
		print_key(out, "private_key", attr);
	if ((attr = find_top(request, GENL_HDRLEN, WGDEVICE_A_LISTEN_PORT)))
		fprintf(out, "listen_port=%u\n", mnl_attr_get_u16(attr));
	if ((attr = find_top(request, GENL_HDRLEN, WGDEVICE_A_PEERS)))
		mnl_attr_for_each_nested(peer, attr)
			print_peer(out, peer);
	fputc('\n', out);
	fclose(out);
	answer = ask(device, text);
	if (!answer || !fgets(line, sizeof(line), answer))
		return -ENODEV;
	return -(int)labs(strtol(line + strlen("errno="), NULL, 10));
}

static void parse_key(uint8_t key[WG_KEY_LEN], const char *hex)
{
	for (size_t i = 0; i < WG_KEY_LEN; i++)
		key[i] = strtoul((char[]){ hex[2 * i], hex[2 * i + 1], 0 }, NULL, 16);
}

/* wireguard-go does not tell its public key. */
static void put_own_keys(struct nlmsghdr *message, const char *hex)
{
	uint8_t private_key[WG_KEY_LEN], public_key[WG_KEY_LEN];
	size_t size = sizeof(public_key);
	EVP_PKEY *pair;

	parse_key(private_key, hex);
	pair = EVP_PKEY_new_raw_private_key(EVP_PKEY_X25519, NULL, private_key, WG_KEY_LEN);
	if (!pair || !EVP_PKEY_get_raw_public_key(pair, public_key, &size))
		abort();
	EVP_PKEY_free(pair);
	mnl_attr_put(message, WGDEVICE_A_PRIVATE_KEY, WG_KEY_LEN, private_key);
	mnl_attr_put(message, WGDEVICE_A_PUBLIC_KEY, WG_KEY_LEN, public_key);
}

static void put_field(struct nlmsghdr *message, const char *name, char *value)
{
	struct __kernel_timespec when = { .tv_sec = strtoll(value, NULL, 10) };
	struct sockaddr_in endpoint = { .sin_family = AF_INET };
	uint8_t key[WG_KEY_LEN];

	if (!strcmp(name, "private_key")) {
		put_own_keys(message, value);
	} else if (!strcmp(name, "listen_port")) {
		mnl_attr_put_u16(message, WGDEVICE_A_LISTEN_PORT, strtoul(value, NULL, 10));
	} else if (!strcmp(name, "public_key")) {
		parse_key(key, value);
		mnl_attr_put(message, WGPEER_A_PUBLIC_KEY, WG_KEY_LEN, key);
	} else if (!strcmp(name, "last_handshake_time_sec")) {
		mnl_attr_put(message, WGPEER_A_LAST_HANDSHAKE_TIME, sizeof(when), &when);
	} else if (!strcmp(name, "rx_bytes")) {
		mnl_attr_put_u64(message, WGPEER_A_RX_BYTES, strtoull(value, NULL, 10));
	} else if (!strcmp(name, "endpoint")) {
		inet_aton(strsep(&value, ":"), &endpoint.sin_addr);
		endpoint.sin_port = htons(strtoul(value, NULL, 10));
		mnl_attr_put(message, WGPEER_A_ENDPOINT, sizeof(endpoint), &endpoint);
	} else if (!strcmp(name, "allowed_ip")) {
		struct nlattr *list = mnl_attr_nest_start(message, WGPEER_A_ALLOWEDIPS);
		struct nlattr *item = mnl_attr_nest_start(message, 0);

		mnl_attr_put_u32(message, WGALLOWEDIP_A_IPADDR, inet_addr(strsep(&value, "/")));
		mnl_attr_put_u8(message, WGALLOWEDIP_A_CIDR_MASK, strtoul(value, NULL, 10));
		mnl_attr_nest_end(message, item);
		mnl_attr_nest_end(message, list);
	}
}

/* Each peer gets a message of its own, as if the dump were a long one. */
static int get_device(const char *device, const struct nlmsghdr *request)
{
	AUTO(fclose) FILE *answer = ask(device, "get=1\n\n");
	_Alignas(struct nlmsghdr) char buffer[MESSAGE_SIZE];
	struct nlmsghdr *message = begin(buffer, request);
	struct nlattr *list = NULL, *peer = NULL;
	char line[128];

	while (answer && fgets(line, sizeof(line), answer)) {
		char *value = line, *name = strsep(&value, "=");

		if (!strcmp(name, "public_key") || !strcmp(name, "errno")) {
			if (peer) {
				mnl_attr_nest_end(message, peer);
				mnl_attr_nest_end(message, list);
			}
			queue(message);
			if (!strcmp(name, "errno"))
				return 0;
			message = begin(buffer, request);
			list = mnl_attr_nest_start(message, WGDEVICE_A_PEERS);
			peer = mnl_attr_nest_start(message, 0);
		}
		put_field(message, name, value);
	}
	return -EOPNOTSUPP;
}

/* Returns the request's status, or 1 if it is for the real kernel. */
static int answer(int protocol, const struct nlmsghdr *request)
{
	const struct genlmsghdr *generic = mnl_nlmsg_get_payload(request);
	_Alignas(struct nlmsghdr) char buffer[MESSAGE_SIZE];
	const size_t link_header = sizeof(struct ifinfomsg);
	char device[IF_NAMESIZE];

	if (protocol == NETLINK_ROUTE && request->nlmsg_type == RTM_NEWLINK &&
	    is_wireguard(
		    find_nested(find_top(request, link_header, IFLA_LINKINFO), IFLA_INFO_KIND)))
		return create_device(mnl_attr_get_str(find_top(request, link_header, IFLA_IFNAME)));
	if (protocol != NETLINK_GENERIC)
		return 1;
	if (request->nlmsg_type == GENL_ID_CTRL &&
	    is_wireguard(find_top(request, GENL_HDRLEN, CTRL_ATTR_FAMILY_NAME))) {
		struct nlmsghdr *message = begin(buffer, request);

		mnl_attr_put_u16(message, CTRL_ATTR_FAMILY_ID, FAMILY);
		queue(message);
		return getenv("WEFT_NO_WIREGUARD") ? -ENOENT : 0;
	}
	if (request->nlmsg_type != FAMILY)
		return 1;
	if (!if_indextoname(mnl_attr_get_u32(find_top(request, GENL_HDRLEN, WGDEVICE_A_IFINDEX)),
			    device))
		return -ENODEV;
	return generic->cmd == WG_CMD_GET_DEVICE ? get_device(device, request)
						 : set_device(device, request);
}

ssize_t mnl_socket_sendto(const struct mnl_socket *nl, const void *req, size_t siz)
{
	typeof(mnl_socket_sendto) *real = dlsym(RTLD_NEXT, "mnl_socket_sendto");
	const struct nlmsghdr *request = req;
	struct {
		struct nlmsghdr header;
		struct nlmsgerr status;
	} ack = { .header = { sizeof(ack), NLMSG_ERROR, .nlmsg_seq = request->nlmsg_seq } };
	socklen_t size = sizeof(int);
	int protocol = 0;

	getsockopt(mnl_socket_get_fd(nl), SOL_SOCKET, SO_PROTOCOL, &protocol, &size);
	free(reply.bytes);
	reply.read = 0;
	reply.stream = open_memstream(&reply.bytes, &reply.size);
	ack.status.error = answer(protocol, request);
	if (ack.status.error <= 0)
		queue(&ack.header);
	fclose(reply.stream);
	return ack.status.error <= 0 ? (ssize_t)siz : real(nl, req, siz);
}

ssize_t mnl_socket_recvfrom(const struct mnl_socket *nl, void *buf, size_t siz)
{
	typeof(mnl_socket_recvfrom) *real = dlsym(RTLD_NEXT, "mnl_socket_recvfrom");
	const struct nlmsghdr *message;

	if (reply.read == reply.size)
		return real(nl, buf, siz);
	message = (const struct nlmsghdr *)(reply.bytes + reply.read);
	memcpy(buf, message, message->nlmsg_len);
	reply.read += message->nlmsg_len;
	return message->nlmsg_len;
}
