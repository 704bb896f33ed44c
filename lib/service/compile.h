/* From one Service, or one pod's hostPorts, to the frontends that it asks for. Pure functions. */
#pragma once

#include "lib/kube/store/store.h"
#include "lib/service/frontend.h"
#include "lib/service/host_port.h"

/* When two owners ask for one address, the earlier kind wins. */
enum frontend_kind {
	KIND_CLUSTER_IP,
	KIND_NODE_PORT,
	KIND_LOAD_BALANCER,
	KIND_HOST_PORT,
	KIND_EXTERNAL_IP,
	/* Services share these two freely. */
	KIND_PROBE,   /* leads from a load balancer's address to a health port of this node */
	KIND_REFUSAL, /* the ports of a ClusterIP that its Service does not have */
};

/* All that a plan depends on, besides the Service and its slices. */
struct service_node {
	const char *name; /* interned, like the zone */
	const char *zone;
	struct ip_addr addr[FAMILY_COUNT];
	uint16_t health_port; /* 0 for none */
};

struct planned_frontend {
	struct frontend_key key;
	enum frontend_kind kind;
	const char *port_name; /* the Service's own string, or NULL */
	struct frontend_content content;
};

/* Frontends are in the order in which to write them. If a key occurs twice, the first counts. */
struct service_plan {
	struct planned_frontend *frontends;
	size_t count;
	uint16_t health_port;	  /* healthCheckNodePort, or 0 */
	uint32_t local_endpoints; /* ready ones on this node; counted only with a health port */

	const char *warning;	     /* the Service's own string, or NULL */
	struct ip_addr refused_addr; /* an external one that cannot be served */
	bool has_refused_addr;

	struct plan_block *blocks; /* hold the lists */
	bool out_of_memory;
};

/* False for headless and ExternalName Services, those of another proxy, and NULL. */
bool service_is_proxied(const struct kube_service *service);

/* Both fill a zeroed plan, which must be cleared whatever they return: 0 or -ENOMEM. */
int service_compile(struct service_plan *plan, const struct store *store,
		    const struct kube_service *service, const struct service_node *node);
int host_ports_compile(struct service_plan *plan, const struct port_mapping *ports, size_t count,
		       const struct ip_addr pod[FAMILY_COUNT]);

void service_plan_clear(struct service_plan *plan);

static inline void auto_service_plan_clear(struct service_plan *plan)
{
	service_plan_clear(plan);
}

/* "ClusterIP", "NodePort" and so on. */
const char *frontend_kind_name(enum frontend_kind kind);

/* "10.96.0.1:443/TCP". Returns out. */
#define FRONTEND_TEXT_SIZE 64
char *frontend_format(char out[FRONTEND_TEXT_SIZE], const struct frontend_key *key);
