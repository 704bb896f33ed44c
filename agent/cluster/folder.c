/*
 * A scan lists the folder, reads the files that have changed, and at its end gives the store all of
 * their changes together. A long scan is spread over many turns of the loop.
 *
 * inotify says when to scan, and which files are being written. What has changed is decided by
 * stat(), which also sees through the symbolic links of a mounted ConfigMap.
 */
#include "agent/cluster/folder.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "lib/kube/manifest/manifest.h"
#include "lib/base/file.h"
#include "lib/base/hash_index.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"

#define COPIES_NAME "manifests.v1"
#define RESCAN_MS 2000
#define SLICE_MS 4
/* Some editors move a file away just before they write its successor. */
#define ABSENCE_MS 200
#define WRITER_PATIENCE_MS 30000
#define WATCHED_EVENTS                                                                             \
	(IN_MODIFY | IN_CLOSE_WRITE | IN_MOVE | IN_CREATE | IN_DELETE | IN_ATTRIB | IN_MOVE_SELF | \
	 IN_EXCL_UNLINK)

struct file {
	struct manifest manifest; /* its last good content; first, as apply_all() casts it back */
	struct hash_node node;
	char *fault;
	struct stat status;  /* when it was read; an inode of 0 has it read again */
	uint64_t written_ms; /* the last write by a writer that has not closed it, or 0 */
	uint64_t missing_ms; /* since when it has been missing, or 0 */
	unsigned int events; /* how many inotify has reported for it */
	unsigned int scan;   /* the last one that listed it */
	char name[];
};

/* The file that a scan is in the middle of. */
struct reading {
	struct file *file;
	char *text;
	size_t size;
	struct yaml_reader *reader;
	struct manifest manifest;
};

struct folder {
	struct store *store;
	char *path;
	char *copies; /* the folder that has the last good text of each file */
	bool leaves_copies;
	int notify_fd;
	struct event *notify;
	struct event *timer;
	struct hash_index files;
	struct parse_error fault; /* of the folder itself */
	bool started;		  /* a scan has been completed */

	/* The scan under way, if `scanning` is set. */
	bool scanning;
	unsigned int scan; /* counts them */
	uint64_t began_ms;
	bool awaits_absent; /* a file is missing, but not yet for long enough to be dropped */
	bool rescan;	    /* inotify has reported something since it began */
	struct dirent **names;
	int name_count;
	int next_name;
	struct reading reading;

	/* What the store has yet to be given. */
	bool changed;
	bool can_replace; /* `removed` and `added` are all of it */
	struct manifest removed;
	struct manifest added;
};

static char *path_in(char out[PATH_MAX], const char *folder, const char *name)
{
	snprintf(out, PATH_MAX, "%s/%s", folder, name);
	return out;
}

static struct file *get_file(struct folder *folder, const char *name)
{
	struct file *file = hash_find_string(&folder->files, name);

	if (!file && (file = calloc(1, sizeof(*file) + strlen(name) + 1))) {
		memcpy(file->name, name, strlen(name));
		hash_add_string(&folder->files, file, node, name);
	}
	return file;
}

static void file_free(void *entry)
{
	struct file *file = entry;

	manifest_clear(&file->manifest);
	free(file->fault);
	free(file);
}

static void note_event(struct folder *folder, const struct inotify_event *event)
{
	struct file *file;

	folder->rescan = true;
	if (event->mask & IN_Q_OVERFLOW) {
		hash_for_each(struct file, each, &folder->files)
			each->written_ms = each->status.st_ino = 0;
	}
	if (!event->len ||
	    !(event->mask & (IN_MODIFY | IN_CLOSE_WRITE | IN_MOVED_TO | IN_DELETE)) ||
	    !manifest_is_named(event->name))
		return;
	file = get_file(folder, event->name);
	if (!file)
		return;
	file->written_ms = event->mask & IN_MODIFY ? monotonic_ms() : 0;
	file->status.st_ino = 0;
	file->events++;
}

static void read_events(struct folder *folder)
{
	_Alignas(struct inotify_event) char buffer[4096];
	const struct inotify_event *event;
	ssize_t size;

	while ((size = read(folder->notify_fd, buffer, sizeof(buffer))) > 0) {
		for (char *at = buffer; at < buffer + size; at += sizeof(*event) + event->len) {
			event = (const void *)at;
			note_event(folder, event);
		}
	}
}

static void note_change(struct folder *folder, struct manifest *notes,
			const struct manifest *objects)
{
	folder->changed = true;
	for (size_t i = 0; folder->can_replace && i < objects->count; i++)
		folder->can_replace = manifest_add(notes, objects->objects[i]) == 0;
}

/* Takes over the manifest's objects. */
static void set_content(struct folder *folder, struct file *file, struct manifest *manifest)
{
	note_change(folder, &folder->removed, &file->manifest);
	note_change(folder, &folder->added, manifest);
	manifest_clear(&file->manifest);
	file->manifest = *manifest;
	*manifest = (struct manifest){};
}

static void restore_copy(struct folder *folder, struct file *file)
{
	AUTO(free) char *text = NULL;
	struct manifest manifest = {};
	char path[PATH_MAX];
	size_t size;

	if (!manifest_read_text(path_in(path, folder->copies, file->name), &text, &size, NULL) &&
	    !manifest_parse(&manifest, text, size, NULL))
		set_content(folder, file, &manifest);
	manifest_clear(&manifest);
}

static void set_fault(struct folder *folder, struct file *file, const char *message)
{
	if (!folder->started)
		restore_copy(folder, file);
	if (file->fault && strcmp(file->fault, message) == 0)
		return;
	log_error("%s; %s", message,
		  file->manifest.count ? "its last good content stays in force"
				       : "the file is ignored");
	free(file->fault);
	file->fault = strdup(message);
}

static void reading_clear(struct reading *reading)
{
	yaml_reader_free(reading->reader);
	manifest_clear(&reading->manifest);
	free(reading->text);
	*reading = (struct reading){};
}

static void fail_reading(struct folder *folder, int err, struct parse_error *error)
{
	struct file *file = folder->reading.file;
	char path[PATH_MAX];

	manifest_locate_error(error, err, path_in(path, folder->path, file->name));
	set_fault(folder, file, error->message);
	reading_clear(&folder->reading);
}

static void begin_reading(struct folder *folder, struct file *file, const char *path)
{
	struct reading *reading = &folder->reading;
	unsigned int events = file->events;
	struct parse_error error;
	int err = manifest_read_text(path, &reading->text, &reading->size, &error);

	/* If a writer came meanwhile, the text may be half of its work. */
	read_events(folder);
	if ((file->events != events && folder->started) || err == -ENOENT) {
		reading_clear(reading);
		return;
	}
	reading->file = file;
	if (err)
		file->status.st_ino = 0;
	else
		err = yaml_reader_new(&reading->reader, reading->text, reading->size, &error);
	if (err)
		fail_reading(folder, err, &error);
}

static void keep_copy(const struct folder *folder, const char *path)
{
	const struct reading *reading = &folder->reading;
	char copy[PATH_MAX];
	int err = file_write_atomic(path_in(copy, folder->copies, reading->file->name),
				    reading->text, reading->size, 0600);

	if (err) {
		log_warn("cannot keep a copy of %s in %s: %s", path, folder->copies,
			 strerror(-err));
		unlink(copy);
	}
}

static void finish_reading(struct folder *folder)
{
	struct reading *reading = &folder->reading;
	struct file *file = reading->file;
	char path[PATH_MAX];

	path_in(path, folder->path, file->name);
	set_content(folder, file, &reading->manifest);
	if (file->fault)
		log_info("%s is good again", path);
	free(take(file->fault));
	if (!folder->leaves_copies)
		keep_copy(folder, path);
	reading_clear(reading);
}

static void read_document(struct folder *folder)
{
	struct parse_error error;
	int result = manifest_parse_next(&folder->reading.manifest, folder->reading.reader, &error);

	if (result < 0)
		fail_reading(folder, result, &error);
	else if (result == 0)
		finish_reading(folder);
}

static bool is_unchanged(const struct stat *a, const struct stat *b)
{
	return a->st_ino == b->st_ino && a->st_dev == b->st_dev && a->st_size == b->st_size &&
	       a->st_ctim.tv_sec == b->st_ctim.tv_sec && a->st_ctim.tv_nsec == b->st_ctim.tv_nsec;
}

static void check_file(struct folder *folder, const char *name)
{
	struct file *file = get_file(folder, name);
	struct parse_error error;
	char path[PATH_MAX];
	struct stat status;

	if (!file)
		return;
	file->scan = folder->scan;
	file->missing_ms = 0;
	if (stat(path_in(path, folder->path, name), &status)) {
		parse_fail(&error, 0, 0, "%s: %s", path, strerror(errno));
		if (lstat(path, &status) == 0)
			set_fault(folder, file, error.message);
		file->status.st_ino = 0;
		return;
	}
	if (is_unchanged(&file->status, &status) ||
	    (folder->started && file->written_ms &&
	     monotonic_ms() - file->written_ms < WRITER_PATIENCE_MS))
		return;
	file->status = status;
	begin_reading(folder, file, path);
}

/* Returns false if the deadline came first. The next call then starts again. */
static bool drop_missing(struct folder *folder, uint64_t deadline_ms)
{
	uint64_t now = monotonic_ms();
	char copy[PATH_MAX];

	folder->awaits_absent = false;
	hash_for_each(struct file, file, &folder->files) {
		if (file->scan == folder->scan)
			continue;
		if (!file->missing_ms)
			file->missing_ms = now;
		if (file->missing_ms + ABSENCE_MS > folder->began_ms) {
			folder->awaits_absent = true;
			continue;
		}
		if (!folder->leaves_copies)
			unlink(path_in(copy, folder->copies, file->name));
		note_change(folder, &folder->removed, &file->manifest);
		hash_remove(&folder->files, file);
		file_free(file);
		if (monotonic_ms() >= deadline_ms)
			return false;
	}
	return true;
}

static int compare_by_file_name(const void *left, const void *right)
{
	const struct file *const *a = left, *const *b = right;

	return strcmp((*a)->name, (*b)->name);
}

static int apply_all(struct folder *folder)
{
	AUTO(free) const struct manifest **all = calloc(folder->files.count + 1, sizeof(*all));
	size_t count = 0;

	if (!all)
		return -ENOMEM;
	hash_for_each(struct file, file, &folder->files)
		all[count++] = &file->manifest;
	qsort(all, count, sizeof(*all), compare_by_file_name);
	return manifest_apply(folder->store, all, count);
}

static void apply(struct folder *folder)
{
	int result = 0;

	if (!folder->can_replace ||
	    !manifest_replace(folder->store, &folder->removed, &folder->added))
		result = apply_all(folder);
	folder->can_replace = result == 0;
	folder->changed = result < 0;
	manifest_clear(&folder->removed);
	manifest_clear(&folder->added);
}

/* A file may have been deleted while the agent was down, and then its copy must go too. */
static void note_copies(struct folder *folder)
{
	AUTO(free) struct dirent **names = NULL;
	int count = manifest_list_folder(folder->copies, &names);

	for (int i = 0; i < count; i++) {
		get_file(folder, names[i]->d_name);
		free(names[i]);
	}
}

static void begin_scan(struct folder *folder)
{
	/* This is done every time, since the folder itself may have been replaced. */
	inotify_add_watch(folder->notify_fd, folder->path, WATCHED_EVENTS);
	read_events(folder);
	folder->rescan = false;
	folder->scanning = true;
	folder->scan++;
	folder->began_ms = monotonic_ms();
	folder->next_name = 0;
	folder->name_count = manifest_list_folder(folder->path, &folder->names);
}

static void end_scan(struct folder *folder)
{
	int err = MIN(folder->name_count, 0);
	unsigned int pause_ms = RESCAN_MS;

	folder->scanning = false;
	free(take(folder->names));
	if (err && !*folder->fault.message) {
		parse_fail(&folder->fault, err, 0, "%s: %s", folder->path, strerror(-err));
		log_error("%s; its last content stays in force", folder->fault.message);
	} else if (!err) {
		folder->fault.message[0] = '\0';
		folder->changed |= !folder->started;
		folder->started = true;
		if (folder->awaits_absent)
			pause_ms = ABSENCE_MS;
	}
	timer_arm(folder->timer, folder->rescan ? 0 : pause_ms);
	if (folder->changed)
		apply(folder);
}

/* Goes on with the scan under way, or begins one. */
static void scan_until(struct folder *folder, uint64_t deadline_ms)
{
	if (folder->scanning)
		read_events(folder);
	else
		begin_scan(folder);

	while (monotonic_ms() < deadline_ms) {
		if (folder->reading.file) {
			read_document(folder);
		} else if (folder->next_name < folder->name_count) {
			AUTO(free) struct dirent *entry = folder->names[folder->next_name++];

			check_file(folder, entry->d_name);
		} else if (folder->name_count < 0 || drop_missing(folder, deadline_ms)) {
			end_scan(folder);
			return;
		}
	}
	timer_arm(folder->timer, 0);
}

void folder_refresh(struct folder *folder)
{
	if (folder->scanning)
		scan_until(folder, UINT64_MAX);
	scan_until(folder, UINT64_MAX);
}

static void on_change(evutil_socket_t fd, short what, void *context)
{
	scan_until(context, monotonic_ms() + SLICE_MS);
}

int folder_open(struct folder **out, struct event_base *base, struct store *store, const char *path,
		const char *state_dir)
{
	AUTO(folder_close) struct folder *folder = calloc(1, sizeof(*folder));
	char copies[PATH_MAX];
	DIR *probe;
	int err;

	if (!folder)
		return fail_errno(-ENOMEM, "manifests");
	folder->store = store;
	folder->notify_fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
	if (folder->notify_fd < 0)
		return fail_errno(-errno, "cannot follow the manifest folder %s with inotify",
				  path);
	probe = opendir(path);
	if (!probe)
		return fail_errno(-errno, "cannot read the manifest folder %s", path);
	closedir(probe);
	err = file_make_dirs(path_in(copies, state_dir, COPIES_NAME), 0700);
	if (err)
		return fail_errno(err, "cannot create %s", copies);

	folder->path = strdup(path);
	folder->copies = strdup(copies);
	folder->notify =
		event_new(base, folder->notify_fd, EV_READ | EV_PERSIST, on_change, folder);
	folder->timer = evtimer_new(base, on_change, folder);
	if (!folder->path || !folder->copies || !folder->notify || !folder->timer ||
	    event_add(folder->notify, NULL))
		return fail_errno(-ENOMEM, "manifests");
	note_copies(folder);
	timer_arm(folder->timer, 0);
	*out = take(folder);
	return 0;
}

void folder_leave_copies(struct folder *folder)
{
	folder->leaves_copies = true;
}

void folder_close(struct folder *folder)
{
	if (!folder)
		return;
	while (folder->next_name < folder->name_count)
		free(folder->names[folder->next_name++]);
	free(folder->names);
	reading_clear(&folder->reading);
	manifest_clear(&folder->removed);
	manifest_clear(&folder->added);
	hash_clear(&folder->files, file_free);
	timer_free(folder->notify);
	timer_free(folder->timer);
	auto_close(&folder->notify_fd);
	free(folder->path);
	free(folder->copies);
	free(folder);
}

size_t folder_file_count(const struct folder *folder)
{
	size_t count = 0;

	hash_for_each(struct file, file, &folder->files)
		count += !file->missing_ms;
	return count;
}

size_t folder_each_fault(const struct folder *folder,
			 void (*report)(void *context, const char *message), void *context)
{
	size_t count = *folder->fault.message != '\0';

	if (count && report)
		report(context, folder->fault.message);
	hash_for_each(struct file, file, &folder->files) {
		count += file->fault != NULL;
		if (file->fault && report)
			report(context, file->fault);
	}
	return count;
}
