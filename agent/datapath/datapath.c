/* Opening and closing the dataplane, and the node's state that it shares with packets. */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>

#include "agent/datapath/internal.h"
#include "lib/base/log.h"

static void *map_value(const struct datapath *datapath, const char *name, size_t size)
{
	void *value = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED,
			   object_map_fd(datapath, name), 0);

	if (value != MAP_FAILED)
		return value;
	log_errno(-errno, "cannot map %s", name);
	return NULL;
}

/*
 * A new weft_node gets a random generation, because the connection table may have outlived an
 * earlier weft_node and still hold its generations.
 */
static int open_node(struct datapath *datapath)
{
	struct node_state *node = datapath->node = map_value(datapath, "weft_node", sizeof(*node));

	if (!node)
		return -ENOMEM;
	if (datapath->handover.pending) {
		*node = datapath->handover.node;
		node_migrate(node);
	}
	while (!node->handled_mark)
		if (getrandom(&node->handled_mark, sizeof(node->handled_mark), 0) < 0 ||
		    getrandom(&node->generation, sizeof(node->generation), 0) < 0)
			return fail_errno(-errno, "cannot draw a random number");
	node->version = MAPS_VERSION;
	return 0;
}

static int open_usage(struct datapath *datapath)
{
	datapath->usage = map_value(datapath, "weft_usage", sizeof(*datapath->usage));
	if (!datapath->usage)
		return -ENOMEM;
	datapath->usage->capacity = table_capacity(datapath, TABLE_CONNS) / 2;
	datapath->usage->affinity_capacity = table_capacity(datapath, TABLE_AFFINITY);
	return 0;
}

static int open_name_settings(struct datapath *datapath)
{
	struct name_settings *settings = map_value(datapath, "weft_dns", sizeof(*settings));

	if (!settings)
		return -ENOMEM;
	datapath->name_settings = settings;
	while (!settings->salt)
		if (getrandom(&settings->salt, sizeof(settings->salt), 0) < 0)
			return fail_errno(-errno, "cannot draw a random number");
	return 0;
}

static int datapath_new(struct datapath **out, const struct datapath_options *options)
{
	AUTO(datapath_close) struct datapath *datapath = calloc(1, sizeof(*datapath));

	if (datapath)
		datapath->old_conns.fd = datapath->reloaded_fd = -1;
	if (!datapath || (options->pin_dir && !(datapath->pin_dir = strdup(options->pin_dir))))
		return fail_errno(-ENOMEM, "cannot open the dataplane");
	*out = take(datapath);
	return 0;
}

int datapath_rehearse(struct datapath **out, const struct datapath_options *options)
{
	AUTO(datapath_close) struct datapath *datapath = NULL;
	int error = datapath_new(&datapath, options);

	if (error)
		return error;
	datapath->rehearsal = true;
	error = datapath_load(datapath, options);
	if (!error)
		error = inherit_entries(datapath, ROLE_BY_DATAPLANE);
	if (!error)
		*out = take(datapath);
	return error;
}

int datapath_open(struct datapath **out, const struct datapath_options *options)
{
	AUTO(datapath_close) struct datapath *datapath = NULL;
	int error = datapath_new(&datapath, options);

	if (!error)
		error = datapath_load(datapath, options);
	if (!error)
		error = open_node(datapath);
	if (!error)
		error = tables_open(datapath);
	if (!error)
		error = open_usage(datapath);
	if (!error)
		error = open_name_settings(datapath);
	if (!error)
		error = events_open(datapath);
	if (!error)
		error = handover_prepare(datapath);
	if (error)
		return error;
	*out = take(datapath);
	return 0;
}

void datapath_close(struct datapath *datapath)
{
	if (!datapath)
		return;
	reload_cancel(datapath);
	for (size_t i = 0; i < datapath->link_count; i++)
		close(datapath->link_fds[i]);
	free(datapath->link_fds);
	free(datapath->sweep);
	free(datapath->handover.cgroup_dir);
	pin_close(&datapath->old_conns);
	ring_buffer__free(datapath->ring);
	tables_close(datapath);
	if (datapath->node)
		munmap(datapath->node, sizeof(*datapath->node));
	if (datapath->name_settings)
		munmap(datapath->name_settings, sizeof(*datapath->name_settings));
	if (datapath->usage)
		munmap(datapath->usage, sizeof(*datapath->usage));
	auto_close(&datapath->reloaded_fd);
	bpf_object__close(datapath->object);
	free(datapath->pin_dir);
	free(datapath);
}

struct node_state *datapath_node(struct datapath *datapath)
{
	return datapath->rehearsal ? &datapath->handover.node : datapath->node;
}

const struct conn_usage *datapath_usage(const struct datapath *datapath)
{
	return datapath->usage;
}
