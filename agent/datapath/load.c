/*
 * Loads the BPF object. Every agent loads the programs afresh, while the maps are pinned and taken
 * over with their contents.
 */
#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "agent/datapath/internal.h"
#include "lib/base/log.h"
#include "lib/linux/thread.h"

/* ---- Features ---- */

/* Loads the tc program again in a thread, from a copy of the object that uses the same maps. */
struct loader {
	uint32_t omitted;
	struct bpf_object *copy;
	pthread_t thread;
	int error;
};

static int loader_open(struct loader *loader, const struct datapath *datapath)
{
	struct bpf_program *program;
	struct bpf_map *map;
	int error = object_open(&loader->copy);

	if (!error)
		error = object_configure(loader->copy, datapath, loader->omitted);
	if (error)
		return error;
	bpf_object__for_each_program(program, loader->copy)
		bpf_program__set_autoload(program, !strcmp(bpf_program__name(program), TC_PROGRAM));
	bpf_object__for_each_map(map, loader->copy) {
		if (!error && !bpf_map__is_internal(map))
			error = bpf_map__reuse_fd(map, object_map_fd(datapath, bpf_map__name(map)));
	}
	return error;
}

static void *loader_run(void *context)
{
	struct loader *loader = context;

	loader->error = bpf_object__load(loader->copy);
	return NULL;
}

static void loader_free(struct loader *loader)
{
	if (loader)
		bpf_object__close(loader->copy);
	free(loader);
}

DEFINE_AUTO(struct loader *, loader_free)

static int reload_start(struct datapath *datapath, uint32_t omitted)
{
	AUTO(loader_free) struct loader *loader = calloc(1, sizeof(*loader));
	int error;

	if (!loader)
		return -ENOMEM;
	loader->omitted = omitted;
	error = loader_open(loader, datapath);
	if (!error)
		error = thread_start(&loader->thread, loader_run, loader);
	if (!error)
		datapath->reload = take(loader);
	return error;
}

static int reload_finish(struct datapath *datapath)
{
	AUTO(loader_free) struct loader *loader = NULL;
	int fd;

	if (pthread_tryjoin_np(datapath->reload->thread, NULL))
		return -EINPROGRESS;
	loader = take(datapath->reload);
	if (loader->error)
		return loader->error;
	fd = fcntl(bpf_program__fd(bpf_object__find_program_by_name(loader->copy, TC_PROGRAM)),
		   F_DUPFD_CLOEXEC, 0);
	if (fd < 0)
		return -errno;
	auto_close(&datapath->reloaded_fd);
	datapath->reloaded_fd = fd;
	datapath->omitted = loader->omitted;
	datapath->must_reattach = true;
	return 0;
}

int datapath_include(struct datapath *datapath, uint32_t features)
{
	int error = 0;

	if (datapath->omitted & features && !datapath->reload)
		error = reload_start(datapath, datapath->omitted & ~features);
	if (datapath->reload)
		error = reload_finish(datapath);
	if (error)
		return error;
	error = datapath->must_reattach ? datapath_reattach(datapath) : 0;
	datapath->must_reattach = error;
	/* The thread may have been loading another caller's feature. */
	return !error && datapath->omitted & features ? -EINPROGRESS : error;
}

bool datapath_is_loading(const struct datapath *datapath)
{
	return datapath->reload;
}

uint32_t datapath_omitted(const struct datapath *datapath)
{
	return datapath->omitted;
}

void reload_cancel(struct datapath *datapath)
{
	if (datapath->reload)
		pthread_join(datapath->reload->thread, NULL);
	loader_free(take(datapath->reload));
}

/* A pin that cannot be read may have entries. */
static bool pin_has_entries(const struct datapath *datapath, enum table table)
{
	AUTO(pin_close) struct table_state pin;
	struct table_cursor cursor;

	if (pin_open(datapath, table_map_name(table), &pin))
		return true;
	return pin.fd >= 0 && pin.key_size <= sizeof(cursor.trie_key) &&
	       bpf_map_get_next_key(pin.fd, NULL, cursor.trie_key) != -ENOENT;
}

/* The new programs must carry on what the running ones do, from their first packet. */
static uint32_t features_in_use(const struct datapath *datapath)
{
	uint32_t features = datapath->handover.node.encryption ? FEATURE_ENCRYPTION : 0;

	if (pin_has_entries(datapath, TABLE_EGRESS) || pin_has_entries(datapath, TABLE_EXITS))
		features |= FEATURE_EGRESS_GATEWAY;
	if (datapath->handover.node.uplinks_raised)
		features |= FEATURE_JUMBO;
	return features;
}

/* ---- The whole object ---- */

static int set_size(const struct datapath *datapath, const char *name, uint32_t entries)
{
	return bpf_map__set_max_entries(bpf_object__find_map_by_name(datapath->object, name),
					entries);
}

static int size_conn_index(const struct datapath *datapath)
{
	const struct bpf_map *conns =
		bpf_object__find_map_by_name(datapath->object, table_map_name(TABLE_CONNS));
	uint32_t flows = bpf_map__max_entries(conns) / 2;
	int error = set_size(datapath, "weft_tickets", queue_pages(flows));

	return error ? error : set_size(datapath, "weft_holds", reservation_blocks(flows));
}

static int choose_maps(struct datapath *datapath, const struct datapath_options *options)
{
	int error = 0;

	for (enum table table = 0; !error && table < TABLE_COUNT; table++)
		if (options->capacity[table])
			error = set_size(datapath, table_map_name(table), options->capacity[table]);
	if (!error && datapath->pin_dir)
		error = inherit_begin(datapath);
	if (!error)
		error = size_conn_index(datapath);
	if (!error && datapath->pin_dir)
		error = inherit_maps(datapath);
	datapath->omitted = options->omitted;
	if (!error && datapath->pin_dir)
		datapath->omitted &= ~features_in_use(datapath);
	return error ? error : object_configure(datapath->object, datapath, datapath->omitted);
}

int datapath_load(struct datapath *datapath, const struct datapath_options *options)
{
	int error = object_open(&datapath->object);
	uint32_t zero = 0;

	if (!error)
		error = choose_maps(datapath, options);
	if (error)
		return error;

	object_show_warnings(true);
	error = bpf_object__load(datapath->object);
	object_show_warnings(false);
	object_release_memory();
	if (!error && datapath->old_conns.fd >= 0)
		error = bpf_map_update_elem(object_map_fd(datapath, "weft_old_conns"), &zero,
					    &datapath->old_conns.fd, BPF_ANY);
	if (error)
		return fail_errno(error, "cannot load the BPF programs, which need Linux 5.15 or "
					 "later and CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN");
	return datapath->handover.pending ? inherit_entries(datapath, ROLE_BY_AGENT) : 0;
}
