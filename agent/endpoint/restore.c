/*
 * Start-up. The links say which sandboxes exist, the records say whose they are, and weft_endpoints
 * says what policy they are under. A sandbox survives the loss of the last two: see adopt.c.
 */
#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "agent/endpoint/internal.h"
#include "lib/base/log.h"
#include "weft/cni.h"

DEFINE_AUTO(DIR *, closedir)

static int identify(struct endpoints *endpoints, const struct link_info *link, struct endpoint *out,
		    bool *disconnected)
{
	struct parse_error error;
	int err = record_load(endpoints->record_dir, link->name, out, disconnected, &error);

	if (!err && out->value.ifindex == (uint32_t)link->ifindex)
		return 0;
	if (!err)
		parse_fail(&error, 0, 0, "it is about an earlier link of that name");

	endpoint_clear(out);
	*disconnected = false;
	err = adopt_from_kernel(endpoints, link, out);
	if (!err)
		log_warn("recovered %s from the kernel, because its record in %s is unusable: %s",
			 sandbox_name(out), endpoints->record_dir, error.message);
	return err;
}

/* Whether weft_endpoints still has the sandbox. If so, its value is taken from there. */
static bool read_value(struct sandbox *sandbox)
{
	struct endpoint *endpoint = &sandbox->endpoint;

	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		struct endpoint_value value;

		if (table_get(sandbox->owner->agent->datapath, TABLE_ENDPOINTS,
			      &endpoint->addrs.addr[family], &value) ||
		    value.ifindex != endpoint->value.ifindex)
			continue;
		endpoint->value.ingress_set = value.ingress_set;
		endpoint->value.egress_set = value.egress_set;
		endpoint->value.flags = value.flags & ~ENDPOINT_CAPTURE;
		return true;
	}
	return false;
}

/* A pod's name that is too long for the alias is lost. Without it, no policy would select it. */
static bool needs_its_name(const struct endpoint *endpoint)
{
	return endpoint->rebuilt && !endpoint->pod_name[0] &&
	       (endpoint->value.ingress_set != RULE_SET_NONE ||
		endpoint->value.egress_set != RULE_SET_NONE);
}

static int keep_disconnected(struct sandbox *sandbox)
{
	sandbox->state = SANDBOX_DISCONNECTED;
	link_set_up(sandbox->owner->netlink, (int)sandbox->endpoint.value.ifindex, false);
	return 0;
}

static int restore_sandbox(struct sandbox *sandbox)
{
	char why[WHY_SIZE];
	int err = ipam_restore(sandbox->owner->agent->ipam, &sandbox->endpoint.addrs);

	if (err == -EEXIST) {
		log_error("disconnecting %s, because another sandbox has its address",
			  sandbox_name(&sandbox->endpoint));
		return keep_disconnected(sandbox);
	}
	if (err)
		return err;
	sandbox_index_addrs(sandbox);
	adopt_complete(sandbox);
	if (!read_value(sandbox) || needs_its_name(&sandbox->endpoint))
		return 0;

	err = sandbox_resume(sandbox);
	if (!err && wiring_connect(sandbox, 0, why))
		log_warn("%s: %s", sandbox_name(&sandbox->endpoint), why);
	return err;
}

static int restore_link(const struct link_info *link, void *context)
{
	AUTO(endpoint_clear) struct endpoint endpoint = {};
	struct endpoints *endpoints = context;
	struct sandbox *sandbox;
	bool disconnected = false;
	int err = wiring_is_ours(link) ? identify(endpoints, link, &endpoint, &disconnected)
				       : -ENOENT;

	if (err)
		return err == -ENOENT ? 0 : err;
	sandbox = sandbox_register(endpoints, &endpoint);
	if (!sandbox)
		return -ENOMEM;
	return disconnected ? keep_disconnected(sandbox) : restore_sandbox(sandbox);
}

/* Its addresses count as just freed: other nodes may still take them for the old pod's. */
static void forget_record(struct endpoints *endpoints, const char *host_interface)
{
	AUTO(endpoint_clear) struct endpoint endpoint = {};
	bool disconnected;

	if (!record_load(endpoints->record_dir, host_interface, &endpoint, &disconnected, NULL) &&
	    !ipam_restore(endpoints->agent->ipam, &endpoint.addrs))
		ipam_release(endpoints->agent->ipam, &endpoint.addrs);
	endpoints->removals++;
}

static int prune_records(struct endpoints *endpoints)
{
	AUTO(closedir) DIR *dir = opendir(endpoints->record_dir);
	const struct dirent *entry;

	if (!dir)
		return errno == ENOENT ? 0 : -errno;
	while ((entry = readdir(dir))) {
		const char *suffix = strchrnul(entry->d_name, '.');
		bool is_record =
			suffix - entry->d_name == HOST_INTERFACE_LENGTH && !strcmp(suffix, ".json");
		char name[HOST_INTERFACE_LENGTH + 1];

		snprintf(name, sizeof(name), "%.*s", HOST_INTERFACE_LENGTH, entry->d_name);
		if (is_record && sandbox_by_name(endpoints, name))
			continue;
		if (is_record)
			forget_record(endpoints, name);
		unlinkat(dirfd(dir), entry->d_name, 0);
	}
	return 0;
}

/* The kernel numbers links in order, which tells apart those that were made in the same second. */
static int compare_age(const struct sandbox *a, const struct sandbox *b)
{
	if (a->endpoint.created != b->endpoint.created)
		return a->endpoint.created < b->endpoint.created ? -1 : 1;
	return a->endpoint.value.ifindex < b->endpoint.value.ifindex ? -1 : 1;
}

int sandboxes_restore(struct endpoints *endpoints)
{
	int err = link_each(endpoints->netlink, restore_link, endpoints);

	if (!err)
		err = prune_records(endpoints);
	if (!err)
		err = table_each(endpoints->agent->datapath, TABLE_ENDPOINTS, wiring_prune_entry,
				 endpoints);
	if (err)
		return fail_errno(err, "cannot restore the pods of %s", endpoints->record_dir);

	DL_SORT(endpoints->sandboxes, compare_age);
	if (endpoints->sandboxes)
		log_info("restored %zu endpoints", endpoint_count(endpoints));
	sandboxes_mark(endpoints, TASK_REVIEW);
	sandboxes_step(endpoints, NO_DEADLINE);
	return 0;
}
