/*
 * CHECK: compares the kernel with prevResult, then asks the agent about its own part. Traffic does
 * not depend on a running agent, so the check passes if the agent does not answer.
 */
#include <linux/pkt_cls.h>
#include <linux/pkt_sched.h>
#include <string.h>

#include "plugin/client.h"
#include "plugin/commands.h"
#include "plugin/veth.h"
#include "weft/cni.h"

#define AGENT_TIMEOUT_MS 5000
#define PROGRAM_PREFIX "weft_"

/* What the callbacks below return to end a search. */
#define FOUND 1

static int check_link(struct call *call, struct netlink *netlink, const char *name,
		      const char *place, struct link_info *link)
{
	if (link_find(netlink, name, link))
		return call_fail(call, CNI_CHECK_FAILED, "the link %s is missing from the %s", name,
				 place);
	if (!(link->flags & IFF_UP))
		return call_fail(call, CNI_CHECK_FAILED, "the link %s is down in the %s", name,
				 place);
	return 0;
}

static int match_program(const struct nlmsghdr *message, void *context)
{
	const struct nlattr *table[TCA_MAX + 1];
	const struct nlattr *options[TCA_BPF_MAX + 1];

	netlink_attributes(message, sizeof(struct tcmsg), table, TCA_MAX);
	if (!table[TCA_KIND] || !table[TCA_OPTIONS] ||
	    strcmp(mnl_attr_get_str(table[TCA_KIND]), "bpf") != 0)
		return 0;
	netlink_nested(table[TCA_OPTIONS], options, TCA_BPF_MAX);
	if (!options[TCA_BPF_NAME] || strncmp(mnl_attr_get_str(options[TCA_BPF_NAME]),
					      PROGRAM_PREFIX, strlen(PROGRAM_PREFIX)) != 0)
		return 0;
	return FOUND;
}

static int check_pair(struct call *call, struct veth *veth)
{
	int code = check_link(call, veth->pod, call->interface, "sandbox", &veth->pod_link);
	struct tcmsg *filters;

	if (!code)
		code = check_link(call, veth->host, call->host_interface, "host", &veth->host_link);
	if (code)
		return code;
	if (veth->pod_link.peer != veth->host_link.ifindex)
		return call_fail(call, CNI_CHECK_FAILED, "the link %s is not the peer of %s",
				 call->interface, call->host_interface);

	filters = mnl_nlmsg_get_payload(
		netlink_begin(veth->host, RTM_GETTFILTER, NLM_F_DUMP, sizeof(*filters)));
	filters->tcm_ifindex = veth->host_link.ifindex;
	filters->tcm_parent = TC_H_MAKE(TC_H_CLSACT, TC_H_MIN_INGRESS);
	if (netlink_send(veth->host, match_program, NULL) != FOUND)
		return call_fail(call, CNI_CHECK_FAILED, "the BPF program is missing from %s",
				 call->host_interface);
	return 0;
}

static int match_address(const struct address_info *address, void *context)
{
	const struct address_info *wanted = context;

	if (address->ifindex != wanted->ifindex || !prefix_equal(&address->prefix, &wanted->prefix))
		return 0;
	return FOUND;
}

static int check_address(struct call *call, struct veth *veth, const char *text)
{
	struct address_info wanted = { .ifindex = veth->pod_link.ifindex };
	struct route_info route;

	if (prefix_parse(text, &wanted.prefix))
		return call_fail(call, CNI_UNDECODABLE,
				 "prevResult has the invalid address \"%.60s\"", text);
	if (address_each(veth->pod, match_address, &wanted) != FOUND)
		return call_fail(call, CNI_CHECK_FAILED, "the address %s is missing from %s", text,
				 call->interface);
	if (route_lookup(veth->host, &wanted.prefix.addr, &route) ||
	    route.ifindex != veth->host_link.ifindex)
		return call_fail(call, CNI_CHECK_FAILED, "the host's route to %s by %s is missing",
				 text, call->host_interface);
	return 0;
}

/* Any table will do: a later plugin may have moved the route. */
static int match_route(const struct route_info *route, void *context)
{
	const struct route_info *wanted = context;

	if (route->ifindex != wanted->ifindex || !prefix_equal(&route->dst, &wanted->dst) ||
	    !addr_equal(&route->gateway, &wanted->gateway))
		return 0;
	return FOUND;
}

/* Routes by another gateway are another plugin's to check. */
static int check_route(struct call *call, struct veth *veth, const cJSON *item)
{
	struct route_info wanted = { .ifindex = veth->pod_link.ifindex };
	struct ip_addr gateway;

	if (prefix_parse(json_string(item, "dst", ""), &wanted.dst) ||
	    addr_parse(json_string(item, "gw", ""), &wanted.gateway))
		return 0;
	gateway = veth_gateway(prefix_family(&wanted.dst));
	if (!addr_equal(&gateway, &wanted.gateway) ||
	    route_each(veth->pod, match_route, &wanted) == FOUND)
		return 0;
	return call_fail(call, CNI_CHECK_FAILED, "the route to %s via %s is missing from %s",
			 prefix_text(&wanted.dst), addr_text(&gateway), call->interface);
}

/* The sandbox's interface among the result's, or -1. */
static int find_interface(const struct call *call, const cJSON *result)
{
	const cJSON *item;
	int index = 0;

	cJSON_ArrayForEach(item, json_get(result, "interfaces")) {
		if (strcmp(json_string(item, "name", ""), call->interface) == 0 &&
		    json_string(item, "sandbox", "")[0])
			return index;
		index++;
	}
	return -1;
}

static int check_result(struct call *call, struct veth *veth, const cJSON *result)
{
	int interface = find_interface(call, result);
	const cJSON *item;
	int code = 0;

	if (interface < 0)
		return call_fail(call, CNI_BAD_CONFIG, "prevResult does not list the interface %s",
				 call->interface);
	cJSON_ArrayForEach(item, json_get(result, "ips")) {
		if (!code && json_number(item, "interface", -1) == interface)
			code = check_address(call, veth, json_string(item, "address", ""));
	}
	cJSON_ArrayForEach(item, json_get(result, "routes")) {
		if (!code)
			code = check_route(call, veth, item);
	}
	return code;
}

static int check_with_agent(struct call *call, const struct veth *veth)
{
	AUTO(cJSON_Delete) cJSON *body = cJSON_CreateObject();
	const struct client_request request = {
		.path = CNI_PATH_CHECK,
		.body = body,
		.timeout_ms = AGENT_TIMEOUT_MS,
	};
	int code;

	if (!cJSON_AddStringToObject(body, "hostInterface", call->host_interface) ||
	    !cJSON_AddStringToObject(body, "mac", mac_text(veth->pod_link.mac)))
		return call_fail_memory(call);
	code = client_ask(call, &request, NULL);
	return code == CNI_TRY_AGAIN ? 0 : code;
}

int cni_check(struct call *call)
{
	const cJSON *result = json_get(call->config, "prevResult");
	AUTO(veth_close) struct veth veth = VETH_INIT;
	int code = call_read_sandbox(call, true);

	if (code)
		return code;
	if (!cJSON_IsObject(result))
		return call_fail(call, CNI_BAD_CONFIG,
				 "CHECK needs the result of ADD in prevResult");

	code = veth_open(call, &veth);
	if (!code)
		code = check_pair(call, &veth);
	if (!code)
		code = check_result(call, &veth, result);
	return code ? code : check_with_agent(call, &veth);
}
