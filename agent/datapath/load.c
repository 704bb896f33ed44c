/*
 * Loads the BPF object. Every agent loads the programs afresh, while the maps are pinned and taken
 * over with their contents.
 *
 * Verifying the tc programs is most of the agent's start, and libbpf loads an object's programs one
 * after another. So each direction can be loaded in its own thread, from a copy of the object that
 * uses the same maps.
 */
#include <errno.h>
#include <fcntl.h>

#include "agent/datapath/internal.h"
#include "lib/base/log.h"
#include "lib/linux/thread.h"

struct loader {
	struct datapath *datapath;
	size_t direction;
	uint32_t omitted;
	struct bpf_object *copy;
	pthread_t thread;
	bool has_thread;
	int error;
};

static struct bpf_program *program_of(struct bpf_object *object, size_t point, size_t direction)
{
	return bpf_object__find_program_by_name(object, pipeline_names[point][direction]);
}

/* Leaves the tc programs out of the main object's load. */
static void pipelines_defer(struct datapath *datapath)
{
	for (size_t point = 0; point < ATTACH_POINT_COUNT; point++)
		for (size_t direction = 0; direction < PIPELINE_DIRECTIONS; direction++)
			bpf_program__set_autoload(program_of(datapath->object, point, direction),
						  false);
}

static int loader_open(struct loader *loader)
{
	struct bpf_program *program;
	struct bpf_map *map;
	int error = object_open(&loader->copy);

	if (!error)
		error = object_configure(loader->copy, loader->datapath, loader->omitted);
	if (error)
		return error;
	bpf_object__for_each_program(program, loader->copy)
		bpf_program__set_autoload(program, false);
	for (size_t point = 0; point < ATTACH_POINT_COUNT; point++)
		bpf_program__set_autoload(program_of(loader->copy, point, loader->direction), true);
	bpf_object__for_each_map(map, loader->copy) {
		if (!error && !bpf_map__is_internal(map))
			error = bpf_map__reuse_fd(
				map, object_map_fd(loader->datapath, bpf_map__name(map)));
	}
	return error;
}

static void *loader_run(void *context)
{
	struct loader *loader = context;

	loader->error = bpf_object__load(loader->copy);
	return NULL;
}

static void loaders_close(struct loader loaders[PIPELINE_DIRECTIONS])
{
	for (size_t i = 0; i < PIPELINE_DIRECTIONS; i++) {
		if (loaders[i].has_thread)
			pthread_join(loaders[i].thread, NULL);
		bpf_object__close(loaders[i].copy);
	}
}

/* A loader that gets no thread runs at once. loaders_finish() reports a failure. */
static void loaders_start(struct loader loaders[PIPELINE_DIRECTIONS], struct datapath *datapath,
			  uint32_t omitted)
{
	for (size_t i = 0; i < PIPELINE_DIRECTIONS; i++) {
		struct loader *loader = &loaders[i];

		*loader = (struct loader){ datapath, .direction = i, .omitted = omitted };
		loader->error = loader_open(loader);
		if (loader->error)
			continue;
		loader->has_thread = thread_start(&loader->thread, loader_run, loader) == 0;
		if (!loader->has_thread)
			loader_run(loader);
	}
}

static int keep_programs(const struct loader *loader)
{
	for (size_t point = 0; point < ATTACH_POINT_COUNT; point++) {
		int *held = &loader->datapath->pipeline_fds[point][loader->direction];
		int fd = fcntl(bpf_program__fd(program_of(loader->copy, point, loader->direction)),
			       F_DUPFD_CLOEXEC, 0);

		if (fd < 0)
			return -errno;
		auto_close(held);
		*held = fd;
	}
	return 0;
}

/* Closes the loaders, unless it returns -EINPROGRESS, which it does only if it may not wait. */
static int loaders_finish(struct loader loaders[PIPELINE_DIRECTIONS], bool wait)
{
	int error = 0;

	for (size_t i = 0; i < PIPELINE_DIRECTIONS; i++) {
		struct loader *loader = &loaders[i];

		if (loader->has_thread && (wait ? pthread_join(loader->thread, NULL)
						: pthread_tryjoin_np(loader->thread, NULL)))
			return -EINPROGRESS;
		loader->has_thread = false;
		if (!error)
			error = loader->error;
	}
	for (size_t i = 0; !error && i < PIPELINE_DIRECTIONS; i++)
		error = keep_programs(&loaders[i]);
	if (!error)
		loaders->datapath->omitted = loaders->omitted;
	loaders_close(loaders);
	return error;
}

static int pipelines_load(struct datapath *datapath)
{
	struct loader loaders[PIPELINE_DIRECTIONS];

	loaders_start(loaders, datapath, datapath->omitted);
	return loaders_finish(loaders, true);
}

/* ---- Features ---- */

int datapath_include(struct datapath *datapath, uint32_t features)
{
	int error;

	if (datapath->omitted & features && !datapath->reload) {
		datapath->reload = calloc(PIPELINE_DIRECTIONS, sizeof(*datapath->reload));
		if (!datapath->reload)
			return -ENOMEM;
		loaders_start(datapath->reload, datapath, datapath->omitted & ~features);
	}
	if (datapath->reload) {
		error = loaders_finish(datapath->reload, false);
		if (error != -EINPROGRESS)
			free(take(datapath->reload));
		if (error)
			return error;
		datapath->must_reattach = true;
	}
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
		loaders_close(datapath->reload);
	free(take(datapath->reload));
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

	if (options->two_threads)
		pipelines_defer(datapath);
	object_show_warnings(true);
	error = bpf_object__load(datapath->object);
	if (!error && options->two_threads)
		error = pipelines_load(datapath);
	object_show_warnings(false);
	if (!error && datapath->old_conns.fd >= 0)
		error = bpf_map_update_elem(object_map_fd(datapath, "weft_old_conns"), &zero,
					    &datapath->old_conns.fd, BPF_ANY);
	if (error)
		return fail_errno(error, "cannot load the BPF programs, which need Linux 5.15 or "
					 "later and CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN");
	return datapath->handover.pending ? inherit_entries(datapath, ROLE_BY_AGENT) : 0;
}
