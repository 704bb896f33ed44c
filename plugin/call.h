/*
 * One run of the plugin: what the runtime asked for, and what went wrong. Throughout the plugin a
 * function that takes a call returns 0, or the enum cni_code that it gave to call_fail().
 */
#pragma once

#include <net/if.h>

#include "lib/base/json.h"
#include "lib/base/mac.h"

#define CALL_INPUT_MAX (4 << 20)

enum cni_code {
	CNI_INCOMPATIBLE_VERSION = 1,
	CNI_UNSUPPORTED_FIELD = 2,
	CNI_UNKNOWN_CONTAINER = 3,
	CNI_BAD_VARIABLE = 4,
	CNI_IO_FAILURE = 5,
	CNI_UNDECODABLE = 6,
	CNI_BAD_CONFIG = 7,
	CNI_TRY_AGAIN = 11,
	CNI_UNAVAILABLE = 50,

	/* The specification leaves codes from 100 to each plugin. */
	CNI_CHECK_FAILED = 100,
	CNI_FAILED = 101,
};

enum cni_version {
	CNI_0_3_0,
	CNI_0_3_1,
	CNI_0_4_0,
	CNI_1_0_0,
	CNI_1_1_0,
	CNI_VERSION_COUNT,
};

extern const char *const cni_versions[CNI_VERSION_COUNT];

struct call {
	/* From call_read_config(). The strings belong to config. */
	cJSON *config;
	enum cni_version version;
	const char *network;
	const char *socket_path;

	/* From call_read_sandbox(). */
	const char *container_id;
	const char *interface;
	const char *netns_path; /* "" if not given */
	char host_interface[IF_NAMESIZE];

	/* From call_read_arguments(). Those that were not given are "". */
	char *arguments;
	const char *pod_namespace;
	const char *pod_name;
	const char *pod_uid;
	bool has_mac;
	uint8_t mac[MAC_SIZE];

	cJSON *result; /* to print on success; NULL for nothing */
	char error[1024];
};

int call_fail(struct call *call, enum cni_code code, const char *format, ...) PRINTF(3, 4);
int call_fail_memory(struct call *call);
void call_clear(struct call *call);

int call_read_config(struct call *call, const char *text, size_t size);

/* CNI_CONTAINERID, CNI_IFNAME and CNI_NETNS. */
int call_read_sandbox(struct call *call, bool needs_netns);

/* CNI_ARGS, and the parts of the config that only ADD reads. */
int call_read_arguments(struct call *call);

/* DEL finds a sandbox by this name alone, so it must stay the same in every release. */
void host_interface_name(char out[IF_NAMESIZE], const char *container_id, const char *interface);
