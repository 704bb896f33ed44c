/*
 * An endpoint as JSON. One form serves for the plugin's ADD, for the file that lets an endpoint
 * outlive the agent, and for the listing. Functions return 0 or a negative errno and do not log.
 */
#pragma once

#include "agent/endpoint/endpoint.h"
#include "lib/base/json.h"

#define RECORD_VERSION 1
#define RECORD_PORTS_MAX 4096

/* Frees what an endpoint points to. */
void endpoint_clear(struct endpoint *endpoint);

static inline void auto_endpoint_clear(struct endpoint *endpoint)
{
	endpoint_clear(endpoint);
}

/* Of the value, only the ifindex and the MAC are read and written. */
int endpoint_from_json(struct endpoint *out, const cJSON *json, struct parse_error *error);
cJSON *endpoint_to_json(const struct endpoint *endpoint);

/* Makes a Pod its last_pod, unless that has the same labels and ports. Returns whether it did. */
bool endpoint_note_pod(struct endpoint *endpoint, const struct kube_pod *pod);

/* A record is the file HOST_INTERFACE.json. It also holds what policy reads of last_pod. */
int record_save(const char *dir, const struct endpoint *endpoint, bool disconnected);
int record_load(const char *dir, const char *host_interface, struct endpoint *out,
		bool *disconnected, struct parse_error *error);
bool record_exists(const char *dir, const char *host_interface);
void record_delete(const char *dir, const char *host_interface);
