/* The netlink socket: requests, replies and events. */
#include "lib/linux/netlink.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "lib/base/array.h"
#include "lib/linux/netlink_internal.h"

#define REQUEST_SIZE 4096
#define RECEIVE_SIZE 32768 /* the most that the kernel puts in one part of a dump */
#define EVENT_QUEUE_BYTES (4 << 20)
#define EVENT_BATCH 256
#define REPLY_TIMEOUT_SECONDS 10
#define DUMP_ATTEMPTS 8

struct netlink {
	struct mnl_socket *socket;
	uint32_t sequence;
	char explanation[160];
	char description[256];
	_Alignas(struct nlmsghdr) char request[REQUEST_SIZE];
	_Alignas(struct nlmsghdr) char received[RECEIVE_SIZE];
};

/* The state of one request while its reply is read. */
struct exchange {
	netlink_callback *callback;
	void *context;
	int result;
	bool raced;
	bool done;
};

static int open_socket(struct netlink **out, int protocol, int flags, unsigned int groups)
{
	AUTO(netlink_close) struct netlink *netlink = calloc(1, sizeof(*netlink));

	if (!netlink)
		return -ENOMEM;
	netlink->socket = mnl_socket_open2(protocol, SOCK_CLOEXEC | flags);
	if (!netlink->socket || mnl_socket_bind(netlink->socket, groups, MNL_SOCKET_AUTOPID) < 0)
		return -errno;
	*out = take(netlink);
	return 0;
}

int netlink_open(struct netlink **out, int protocol)
{
	const struct timeval timeout = { .tv_sec = REPLY_TIMEOUT_SECONDS };
	int on = 1;
	int err = open_socket(out, protocol, 0, 0);

	if (err)
		return err;
	/* Requests work without any of these. */
	mnl_socket_setsockopt((*out)->socket, NETLINK_EXT_ACK, &on, sizeof(on));
	mnl_socket_setsockopt((*out)->socket, NETLINK_CAP_ACK, &on, sizeof(on));
	setsockopt(netlink_fd(*out), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
	return 0;
}

int netlink_subscribe(struct netlink **out, unsigned int groups)
{
	int bytes = EVENT_QUEUE_BYTES;
	int err = open_socket(out, NETLINK_ROUTE, SOCK_NONBLOCK, groups);

	if (err)
		return err;
	if (setsockopt(netlink_fd(*out), SOL_SOCKET, SO_RCVBUFFORCE, &bytes, sizeof(bytes)))
		setsockopt(netlink_fd(*out), SOL_SOCKET, SO_RCVBUF, &bytes, sizeof(bytes));
	return 0;
}

void netlink_close(struct netlink *netlink)
{
	if (!netlink)
		return;
	if (netlink->socket)
		mnl_socket_close(netlink->socket);
	free(netlink);
}

int netlink_fd(const struct netlink *netlink)
{
	return mnl_socket_get_fd(netlink->socket);
}

struct nlmsghdr *netlink_begin(struct netlink *netlink, uint16_t type, uint16_t flags,
			       size_t header_size)
{
	struct nlmsghdr *message;

	/* libmnl leaves the padding of attributes as it finds it. */
	memset(netlink->request, 0, sizeof(netlink->request));
	message = mnl_nlmsg_put_header(netlink->request);
	message->nlmsg_type = type;
	message->nlmsg_flags = NLM_F_REQUEST | NLM_F_ACK | flags;
	mnl_nlmsg_put_extra_header(message, header_size);
	return message;
}

void index_attributes(const void *start, size_t size, const struct nlattr **table, unsigned int max)
{
	const struct nlattr *attr;

	for (unsigned int type = 0; type <= max; type++)
		table[type] = NULL;
	mnl_attr_for_each_payload(start, size) {
		if (mnl_attr_get_type(attr) <= max)
			table[mnl_attr_get_type(attr)] = attr;
	}
}

void netlink_attributes(const struct nlmsghdr *message, size_t header_size,
			const struct nlattr **table, unsigned int max)
{
	const char *start = mnl_nlmsg_get_payload_offset(message, header_size);
	const char *end = (const char *)message + message->nlmsg_len;

	index_attributes(start, end > start ? end - start : 0, table, max);
}

void netlink_nested(const struct nlattr *nest, const struct nlattr **table, unsigned int max)
{
	index_attributes(mnl_attr_get_payload(nest), mnl_attr_get_payload_len(nest), table, max);
}

uint32_t attribute_u32(const struct nlattr *attribute)
{
	if (!attribute || mnl_attr_get_payload_len(attribute) != sizeof(uint32_t))
		return 0;
	return mnl_attr_get_u32(attribute);
}

void attribute_text(const struct nlattr *attribute, char *out, size_t size)
{
	if (attribute)
		snprintf(out, size, "%.*s", (int)mnl_attr_get_payload_len(attribute),
			 (const char *)mnl_attr_get_payload(attribute));
}

void attribute_mac(const struct nlattr *attribute, uint8_t *out)
{
	if (attribute && mnl_attr_get_payload_len(attribute) == MAC_SIZE)
		memcpy(out, mnl_attr_get_payload(attribute), MAC_SIZE);
}

/* An acknowledgement and the end of a dump both begin with the request's status. */
static int read_status(struct netlink *netlink, const struct nlmsghdr *message)
{
	size_t header_size =
		message->nlmsg_type == NLMSG_ERROR ? sizeof(struct nlmsgerr) : sizeof(int);
	const struct nlattr *table[NLMSGERR_ATTR_MSG + 1];

	if (mnl_nlmsg_get_payload_len(message) < header_size)
		return message->nlmsg_type == NLMSG_DONE ? 0 : -EBADMSG;
	if (message->nlmsg_flags & NLM_F_ACK_TLVS) {
		netlink_attributes(message, header_size, table, NLMSGERR_ATTR_MSG);
		attribute_text(table[NLMSGERR_ATTR_MSG], netlink->explanation,
			       sizeof(netlink->explanation));
	}
	return *(const int *)mnl_nlmsg_get_payload(message);
}

static void read_part(struct netlink *netlink, int size, struct exchange *exchange)
{
	const struct nlmsghdr *message = (const struct nlmsghdr *)netlink->received;

	for (; mnl_nlmsg_ok(message, size); message = mnl_nlmsg_next(message, &size)) {
		if (message->nlmsg_seq != netlink->sequence)
			continue; /* left over from a request that timed out */
		if (message->nlmsg_flags & NLM_F_DUMP_INTR)
			exchange->raced = true;
		if (message->nlmsg_type == NLMSG_ERROR || message->nlmsg_type == NLMSG_DONE) {
			int status = read_status(netlink, message);

			if (!exchange->result && status < 0)
				exchange->result = status;
			exchange->done = true;
			return;
		}
		if (exchange->callback && !exchange->result)
			exchange->result = exchange->callback(message, exchange->context);
	}
}

int netlink_send(struct netlink *netlink, netlink_callback *callback, void *context)
{
	struct nlmsghdr *request = (struct nlmsghdr *)netlink->request;
	struct exchange exchange = { .callback = callback, .context = context };

	netlink->explanation[0] = '\0';
	request->nlmsg_seq = ++netlink->sequence;
	if (mnl_socket_sendto(netlink->socket, request, request->nlmsg_len) < 0)
		return -errno;
	while (!exchange.done) {
		ssize_t size =
			mnl_socket_recvfrom(netlink->socket, netlink->received, RECEIVE_SIZE);

		if (size >= 0)
			read_part(netlink, (int)size, &exchange);
		else if (errno != EINTR)
			return errno == EAGAIN ? -ETIMEDOUT : -errno;
	}
	return !exchange.result && exchange.raced ? -EINTR : exchange.result;
}

const char *netlink_strerror(struct netlink *netlink, int error)
{
	if (!netlink->explanation[0])
		return strerror(-error);
	snprintf(netlink->description, sizeof(netlink->description), "%s (%s)", strerror(-error),
		 netlink->explanation);
	return netlink->description;
}

int netlink_read_events(struct netlink *netlink, netlink_callback *callback, void *context)
{
	for (int count = 0; count < EVENT_BATCH; count++) {
		const struct nlmsghdr *message = (const struct nlmsghdr *)netlink->received;
		int size =
			(int)mnl_socket_recvfrom(netlink->socket, netlink->received, RECEIVE_SIZE);

		if (size < 0 && (errno == EAGAIN || errno == EINTR))
			return 0;
		if (size < 0)
			return errno == ENOSPC ? -ENOBUFS : -errno; /* ENOSPC: one was truncated */
		for (; mnl_nlmsg_ok(message, size); message = mnl_nlmsg_next(message, &size)) {
			int result = callback(message, context);

			if (result)
				return result;
		}
	}
	return 0;
}

static int collect(const struct nlmsghdr *message, void *context)
{
	struct listing *listing = context;
	void *item = array_reserve(&listing->items, listing->count, 1, listing->item_size);

	if (!item)
		return -ENOMEM;
	if (!listing->parse(message, item))
		listing->count++;
	return 0;
}

int listing_fill(struct listing *listing, struct netlink *netlink)
{
	int err = -EINTR;

	for (int attempt = 0; attempt < DUMP_ATTEMPTS && err == -EINTR; attempt++) {
		listing->count = 0;
		err = netlink_send(netlink, collect, listing);
	}
	return err;
}
