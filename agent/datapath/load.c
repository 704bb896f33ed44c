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
	struct bpf_object *copy;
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

static int set_old_conns(struct bpf_object *object, const struct datapath *datapath)
{
	return object_set_old_conns(object, &datapath->old_conns,
				    conns_format(&datapath->old_conns));
}

static int loader_open(struct loader *loader)
{
	struct bpf_program *program;
	struct bpf_map *map;
	int error = object_open(&loader->copy);

	if (!error)
		error = set_old_conns(loader->copy, loader->datapath);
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
	for (size_t point = 0; !loader->error && point < ATTACH_POINT_COUNT; point++) {
		int *fd = &loader->datapath->pipeline_fds[point][loader->direction];

		*fd = fcntl(bpf_program__fd(program_of(loader->copy, point, loader->direction)),
			    F_DUPFD_CLOEXEC, 0);
		if (*fd < 0)
			loader->error = -errno;
	}
	return NULL;
}

static int pipelines_load(struct datapath *datapath)
{
	struct loader in = { .datapath = datapath }, out = { .datapath = datapath, .direction = 1 };
	int error = loader_open(&in);
	pthread_t thread;

	if (!error)
		error = loader_open(&out);
	if (!error) {
		bool has_thread = thread_start(&thread, loader_run, &out) == 0;

		loader_run(&in);
		if (has_thread)
			pthread_join(thread, NULL);
		else
			loader_run(&out);
		error = in.error ?: out.error;
	}
	bpf_object__close(in.copy);
	bpf_object__close(out.copy);
	return error;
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
	return error ? error : set_old_conns(datapath->object, datapath);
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
