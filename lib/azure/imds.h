/* What Azure's instance metadata service says about a machine's NICs. Nothing here has effects. */
#pragma once

#include "lib/base/addr.h"
#include "lib/base/json.h"
#include "lib/base/mac.h"

#define IMDS_ADDRESS 0xa9fea9fe	      /* 169.254.169.254 */
#define WIRESERVER_ADDRESS 0xa83f8110 /* 168.63.129.16 */

#define IMDS_NICS_MAX 32
#define IMDS_ADDRS_MAX 512 /* for one NIC: twice Azure's limit */

/* Azure's IPv6 subnets all have this length, and IMDS does not list them. */
#define IPV6_SUBNET_LENGTH 64

struct imds_nic {
	uint8_t mac[MAC_SIZE];
	struct ip_prefix subnet; /* IPv4 */
	struct ip_addr *addrs;	 /* of both families, in order; the primary ones are not marked */
	size_t addr_count;
};

/* In order of MAC, since IMDS has no order of its own. */
struct imds_network {
	size_t count;
	struct imds_nic nics[IMDS_NICS_MAX];
};

/*
 * Reads the body of /metadata/instance/network. A NIC without a MAC or a subnet is left out, as is
 * an address that no NIC could have. Returns 0, -EINVAL, -E2BIG or -ENOMEM.
 */
int imds_parse(struct imds_network **out, const cJSON *json, struct parse_error *error);
void imds_free(struct imds_network *network);
DEFINE_AUTO(struct imds_network *, imds_free)

/* Both accept NULL. */
const struct imds_nic *imds_nic_by_mac(const struct imds_network *network, const uint8_t *mac);
bool imds_nic_has(const struct imds_nic *nic, const struct ip_addr *addr);
