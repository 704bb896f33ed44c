/* What the plugin and the agent agree on. */
#pragma once

#define CNI_PLUGIN_NAME "weft-cni"

/* The host end of a pod's veth is named by this prefix and a hash, 15 characters in all. */
#define HOST_INTERFACE_PREFIX "weft"
#define HOST_INTERFACE_LENGTH 15

/* Each takes a JSON object that names the sandbox by "hostInterface". */
#define CNI_PATH_ADD "/v1/cni/add"
#define CNI_PATH_DEL "/v1/cni/del"
#define CNI_PATH_CHECK "/v1/cni/check"

#define CNI_PATH_STATUS "/v1/cni/status"
#define CNI_PATH_ENDPOINTS "/v1/endpoints"
