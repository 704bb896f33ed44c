/*
 * inotify says when to look, and which files are being written. What changed is decided by stat(),
 * which also sees through the symbolic links of a mounted ConfigMap.
 */
#include "agent/cluster/folder.h"

#include <errno.h>
#include <event2/event.h>
#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <uthash.h>

#include "lib/kube/manifest/manifest.h"
#include "lib/base/file.h"
#include "lib/base/log.h"

#define COPIES_NAME "manifests.v1"
#define RESCAN_MS 2000
/* Some editors move a file away just before they write its successor. */
#define ABSENCE_MS 200
#define WRITER_PATIENCE_MS 30000
#define WATCHED_EVENTS                                                                             \
	(IN_MODIFY | IN_CLOSE_WRITE | IN_MOVE | IN_CREATE | IN_DELETE | IN_ATTRIB | IN_MOVE_SELF | \
	 IN_EXCL_UNLINK)

struct file {
	struct manifest manifest;
	char *fault;
	struct stat status;  /* when it was read; zeroes to have it read again */
	uint64_t written_ms; /* the last write by a writer that has not closed it, or 0 */
	uint64_t missing_ms; /* since when, or 0 */
	unsigned int touches;
	bool listed;
	UT_hash_handle hh;
	char name[];
};

struct folder {
	struct store *store;
	char *path;
	char *copies;
	int notify_fd;
	struct event *notify;
	struct event *timer;
	struct file *files;
	struct parse_error fault; /* of the folder itself */
	struct manifest removed;  /* since the store was last brought up to date */
	struct manifest added;
	bool changed;
	bool can_replace; /* those two are all that the store lacks */
	bool stirred;	  /* since the scan began */
	bool started;
};

static char *path_in(char out[PATH_MAX], const char *folder, const char *name)
{
	snprintf(out, PATH_MAX, "%s/%s", folder, name);
	return out;
}

static void scan_in(struct folder *folder, unsigned int ms)
{
	evtimer_add(folder->timer, (&(struct timeval){ ms / 1000, ms % 1000 * 1000L }));
}

static struct file *get_file(struct folder *folder, const char *name)
{
	struct file *file;

	HASH_FIND_STR(folder->files, name, file);
	if (!file && (file = calloc(1, sizeof(*file) + strlen(name) + 1))) {
		memcpy(file->name, name, strlen(name));
		HASH_ADD_STR(folder->files, name, file);
	}
	return file;
}

static void drop_file(struct folder *folder, struct file *file)
{
	HASH_DEL(folder->files, file);
	manifest_clear(&file->manifest);
	free(file->fault);
	free(file);
}

static void note_event(struct folder *folder, const struct inotify_event *event)
{
	struct file *file;

	folder->stirred = true;
	if (event->mask & IN_Q_OVERFLOW) {
		for (file = folder->files; file; file = file->hh.next)
			file->written_ms = file->status.st_ino = 0;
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
	file->touches++;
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

static int set_content(struct folder *folder, struct file *file, const char *text, size_t size,
		       struct parse_error *error)
{
	struct manifest manifest = {};
	int err = manifest_parse(&manifest, text, size, error);

	if (err) {
		manifest_clear(&manifest);
		return err;
	}
	note_change(folder, &folder->removed, &file->manifest);
	note_change(folder, &folder->added, &manifest);
	manifest_clear(&file->manifest);
	file->manifest = manifest;
	return 0;
}

static void restore_copy(struct folder *folder, struct file *file)
{
	AUTO(free) char *text = NULL;
	char path[PATH_MAX];
	size_t size;

	if (!manifest_read_text(path_in(path, folder->copies, file->name), &text, &size, NULL))
		set_content(folder, file, text, size, NULL);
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

static void read_file(struct folder *folder, struct file *file, const char *path)
{
	unsigned int touches = file->touches;
	AUTO(free) char *text = NULL;
	struct parse_error error;
	char copy[PATH_MAX];
	size_t size = 0;
	int err = manifest_read_text(path, &text, &size, &error);

	/* A writer that came meanwhile may have shown us half of its work. */
	read_events(folder);
	if ((file->touches != touches && folder->started) || err == -ENOENT)
		return;
	if (err)
		file->status.st_ino = 0;
	err = err ?: set_content(folder, file, text, size, &error);
	if (err) {
		manifest_blame(&error, err, path);
		set_fault(folder, file, error.message);
		return;
	}
	if (file->fault)
		log_info("%s is good again", path);
	free(take(file->fault));
	err = file_write_atomic(path_in(copy, folder->copies, file->name), text, size, 0600);
	if (err) {
		log_warn("cannot keep a copy of %s in %s: %s", path, folder->copies,
			 strerror(-err));
		unlink(copy);
	}
}

static bool is_unchanged(const struct stat *a, const struct stat *b)
{
	return a->st_ino == b->st_ino && a->st_dev == b->st_dev && a->st_size == b->st_size &&
	       a->st_ctim.tv_sec == b->st_ctim.tv_sec && a->st_ctim.tv_nsec == b->st_ctim.tv_nsec;
}

static void visit_file(struct folder *folder, const char *name)
{
	struct file *file = get_file(folder, name);
	struct parse_error error;
	char path[PATH_MAX];
	struct stat status;

	if (!file)
		return;
	file->listed = true;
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
	read_file(folder, file, path);
}

/* Returns whether some file's absence is still in doubt. */
static bool drop_missing(struct folder *folder)
{
	uint64_t now = monotonic_ms();
	struct file *file, *next;
	bool in_doubt = false;
	char copy[PATH_MAX];

	HASH_ITER(hh, folder->files, file, next) {
		if (!file->listed && !file->missing_ms)
			file->missing_ms = now;
		if (!file->listed && now - file->missing_ms >= ABSENCE_MS) {
			unlink(path_in(copy, folder->copies, file->name));
			note_change(folder, &folder->removed, &file->manifest);
			drop_file(folder, file);
			continue;
		}
		in_doubt |= !file->listed;
		file->listed = false;
	}
	return in_doubt;
}

static int compare_files(const struct file *a, const struct file *b)
{
	return strcmp(a->name, b->name);
}

static int apply_all(struct folder *folder)
{
	size_t room = HASH_COUNT(folder->files) + 1;
	AUTO(free) const struct manifest **all = calloc(room, sizeof(*all));
	size_t count = 0;

	HASH_SORT(folder->files, compare_files);
	for (struct file *file = folder->files; all && file; file = file->hh.next)
		all[count++] = &file->manifest;
	return all ? manifest_apply(folder->store, all, count) : -ENOMEM;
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

static int visit_all(struct folder *folder, const char *path,
		     void (*visit)(struct folder *folder, const char *name))
{
	AUTO(free) struct dirent **names = NULL;
	int count = manifest_list_folder(path, &names);

	for (int i = 0; i < count; i++) {
		visit(folder, names[i]->d_name);
		free(names[i]);
	}
	return count < 0 ? count : 0;
}

/* So that the copy of a file that went while the agent was down goes too. */
static void visit_copy(struct folder *folder, const char *name)
{
	get_file(folder, name);
}

void folder_refresh(struct folder *folder)
{
	bool in_doubt = false;
	int err;

	/* Every time, since the folder itself may have been replaced. */
	inotify_add_watch(folder->notify_fd, folder->path, WATCHED_EVENTS);
	read_events(folder);
	folder->stirred = false;
	if (!folder->started)
		visit_all(folder, folder->copies, visit_copy);

	err = visit_all(folder, folder->path, visit_file);
	if (err && !*folder->fault.message) {
		parse_fail(&folder->fault, err, 0, "%s: %s", folder->path, strerror(-err));
		log_error("%s; its last content stays in force", folder->fault.message);
	} else if (!err) {
		folder->fault.message[0] = '\0';
		folder->changed |= !folder->started;
		folder->started = true;
		in_doubt = drop_missing(folder);
	}
	scan_in(folder, folder->stirred ? 0 : in_doubt ? ABSENCE_MS : RESCAN_MS);
	if (folder->changed)
		apply(folder);
}

static void on_change(evutil_socket_t fd, short what, void *context)
{
	folder_refresh(context);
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
	scan_in(folder, 0);
	*out = take(folder);
	return 0;
}

void folder_close(struct folder *folder)
{
	if (!folder)
		return;
	while (folder->files)
		drop_file(folder, folder->files);
	if (folder->notify)
		event_free(folder->notify);
	if (folder->timer)
		event_free(folder->timer);
	auto_close(&folder->notify_fd);
	free(folder->path);
	free(folder->copies);
	free(folder);
}

size_t folder_file_count(const struct folder *folder)
{
	size_t count = 0;

	for (const struct file *file = folder->files; file; file = file->hh.next)
		count += !file->missing_ms;
	return count;
}

size_t folder_each_fault(const struct folder *folder,
			 void (*visit)(void *context, const char *message), void *context)
{
	size_t count = *folder->fault.message != '\0';

	if (count && visit)
		visit(context, folder->fault.message);
	for (const struct file *file = folder->files; file; file = file->hh.next) {
		count += file->fault != NULL;
		if (file->fault && visit)
			visit(context, file->fault);
	}
	return count;
}
