/* A pod's hostPort. */
#pragma once

#include <stdint.h>

#include "weft/addr.h"

/* From the runtime's portMappings capability. */
struct port_mapping {
	struct ip_addr host_addr; /* unset for every address; else as given, even 0.0.0.0 or :: */
	uint16_t host_port;	  /* host order */
	uint16_t container_port;
	uint8_t proto; /* IPPROTO_* */
};
