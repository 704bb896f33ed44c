/* DEL and GC. Deleting the host end removes the pair, so neither needs the sandbox's namespace. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>

#include "lib/linux/netlink.h"
#include "plugin/client.h"
#include "plugin/commands.h"
#include "weft/cni.h"

#define DELETE_TIMEOUT_MS 30000
#define LIST_TIMEOUT_MS 10000

/* Returns 1 for the removal of the link whose ifindex is the context. */
static int is_removal(const struct nlmsghdr *message, void *context)
{
	struct link_info link;

	return message->nlmsg_type == RTM_DELLINK && !link_parse(message, &link) &&
	       link.ifindex == *(int *)context;
}

/* The runtime waits for the plugin's output to close, so the child must not hold it. */
static void delete_and_exit(int ifindex)
{
	struct netlink *netlink;

	close(STDIN_FILENO);
	close(STDOUT_FILENO);
	close(STDERR_FILENO);
	_exit(netlink_open(&netlink, NETLINK_ROUTE) || link_delete(netlink, ifindex));
}

/*
 * The kernel announces a link's removal long before it answers the request, and by then both names
 * are free. So a child process sends the request and waits for the answer, while this one waits
 * only for the announcement. Returns whether the announcement came.
 */
static bool delete_in_background(int ifindex)
{
	AUTO(netlink_close) struct netlink *events = NULL;
	AUTO(close) int child_alive = -1;
	struct pollfd waited[2];
	int ends[2];
	pid_t child;

	if (netlink_subscribe(&events, RTMGRP_LINK) || pipe2(ends, O_CLOEXEC))
		return false;
	child_alive = ends[0];
	child = fork();
	if (child == 0) {
		netlink_close(events);
		delete_and_exit(ifindex);
	}
	close(ends[1]);

	waited[0] = (struct pollfd){ .fd = netlink_fd(events), .events = POLLIN };
	waited[1] = (struct pollfd){ .fd = child_alive, .events = POLLIN };
	while (child > 0 && poll(waited, ARRAY_SIZE(waited), DELETE_TIMEOUT_MS) > 0) {
		int result = netlink_read_events(events, is_removal, &ifindex);

		if (result || waited[1].revents)
			return result == 1;
	}
	return false;
}

static int remove_sandbox(struct call *call, const char *host_interface)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	struct link_info link;
	int err = netlink_open(&netlink, NETLINK_ROUTE);

	if (!err)
		err = link_find(netlink, host_interface, &link);
	if (!err && !delete_in_background(link.ifindex))
		err = link_delete(netlink, link.ifindex);
	if (err && err != -ENODEV)
		return call_fail(call, CNI_FAILED, "cannot delete the veth pair %s: %s",
				 host_interface, strerror(-err));

	client_release(call, host_interface);
	return 0;
}

int cni_del(struct call *call)
{
	int code = call_read_sandbox(call, false);

	return code ? code : remove_sandbox(call, call->host_interface);
}

static bool is_attachment_list(const cJSON *list)
{
	const cJSON *item;

	cJSON_ArrayForEach(item, list) {
		if (!json_string(item, "containerID", NULL) || !json_string(item, "ifname", NULL))
			return false;
	}
	return cJSON_IsArray(list) || cJSON_IsNull(list);
}

static bool is_stale(const struct call *call, const cJSON *endpoint, const cJSON *valid)
{
	const char *container_id = json_string(endpoint, "containerID", "");
	const char *interface = json_string(endpoint, "interface", "");
	const cJSON *item;

	cJSON_ArrayForEach(item, valid) {
		if (strcmp(json_string(item, "containerID", ""), container_id) == 0 &&
		    strcmp(json_string(item, "ifname", ""), interface) == 0)
			return false;
	}
	return strcmp(json_string(endpoint, "network", ""), call->network) == 0;
}

int cni_gc(struct call *call)
{
	static const char key[] = "cni.dev/valid-attachments";
	const struct client_request list = { .path = CNI_PATH_ENDPOINTS,
					     .timeout_ms = LIST_TIMEOUT_MS };
	const cJSON *valid = cJSON_GetObjectItemCaseSensitive(call->config, key);
	AUTO(cJSON_Delete) cJSON *reply = NULL;
	const cJSON *endpoint;
	int code;

	/* An empty list means that every sandbox is stale. Without a list, none is known to be. */
	if (!valid)
		return 0;
	if (!is_attachment_list(valid))
		return call_fail(call, CNI_BAD_CONFIG,
				 "%s must be a list of objects with containerID and ifname", key);

	code = client_ask(call, &list, &reply);
	cJSON_ArrayForEach(endpoint, json_get(reply, "endpoints")) {
		if (is_stale(call, endpoint, valid) &&
		    remove_sandbox(call, json_string(endpoint, "hostInterface", "")))
			code = CNI_FAILED;
	}
	return code;
}
