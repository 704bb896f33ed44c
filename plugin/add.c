/* ADD: make the pair, have the agent connect its host end, then set up the pod's end. */
#include "plugin/client.h"
#include "plugin/commands.h"
#include "plugin/result.h"
#include "weft/cni.h"

/* Long enough for an agent to restart. */
#define AGENT_RETRY_MS 5000

/* The agent gives up, with a reason, well before this. */
#define AGENT_TIMEOUT_MS 40000

static bool describe_sandbox(cJSON *body, const struct call *call, const struct veth *veth)
{
	const cJSON *ports = json_get(call->config, "runtimeConfig.portMappings");

	return cJSON_AddStringToObject(body, "containerID", call->container_id) &&
	       cJSON_AddStringToObject(body, "interface", call->interface) &&
	       cJSON_AddStringToObject(body, "network", call->network) &&
	       cJSON_AddStringToObject(body, "namespace", call->pod_namespace) &&
	       cJSON_AddStringToObject(body, "name", call->pod_name) &&
	       cJSON_AddStringToObject(body, "uid", call->pod_uid) &&
	       cJSON_AddStringToObject(body, "hostInterface", call->host_interface) &&
	       cJSON_AddNumberToObject(body, "ifindex", veth->host_link.ifindex) &&
	       cJSON_AddStringToObject(body, "mac", mac_text(veth->pod_link.mac)) &&
	       (!ports ||
		cJSON_AddItemToObject(body, "portMappings", cJSON_Duplicate(ports, true)));
}

static int read_network(struct call *call, const cJSON *reply, struct pod_network *network)
{
	double mtu = json_number(reply, "mtu", 0);
	double gso_max_size = json_number(reply, "gsoMaxSize", 0);
	const cJSON *item;
	bool found = false;

	cJSON_ArrayForEach(item, json_get(reply, "addresses")) {
		struct ip_addr addr;

		if (!addr_parse(json_string(item, "", ""), &addr)) {
			network->addr[addr_family(&addr)] = addr;
			found = true;
		}
	}
	if (!found || mtu < 1 || mtu > UINT16_MAX)
		return call_fail(call, CNI_FAILED, "the agent's reply lacks an address or the MTU");
	network->mtu = (uint32_t)mtu;
	if (gso_max_size >= mtu && gso_max_size <= UINT16_MAX)
		network->gso_max_size = (uint32_t)gso_max_size;
	return 0;
}

static int connect_pair(struct call *call, struct veth *veth)
{
	AUTO(cJSON_Delete) cJSON *body = cJSON_CreateObject();
	AUTO(cJSON_Delete) cJSON *reply = NULL;
	const struct client_request request = {
		.path = CNI_PATH_ADD,
		.body = body,
		.retry_ms = AGENT_RETRY_MS,
		.timeout_ms = AGENT_TIMEOUT_MS,
	};
	struct pod_network network = {};
	int code;

	if (!describe_sandbox(body, call, veth))
		return call_fail_memory(call);
	code = client_ask(call, &request, &reply);
	if (!code)
		code = read_network(call, reply, &network);
	if (!code)
		code = veth_configure(call, veth, &network);
	return code ? code : result_append(call, veth, &network);
}

int cni_add(struct call *call)
{
	AUTO(veth_close) struct veth veth = VETH_INIT;
	int code = call_read_sandbox(call, true);

	if (!code)
		code = call_read_arguments(call);
	if (!code)
		code = result_start(call);
	if (!code)
		code = veth_open(call, &veth);
	if (!code)
		code = veth_create(call, &veth);
	if (code)
		return code;

	code = connect_pair(call, &veth);
	if (code) {
		link_delete(veth.host, veth.host_link.ifindex);
		client_release(call, call->host_interface);
	}
	return code;
}
