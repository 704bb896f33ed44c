#include "lib/kube/manifest/files.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "lib/base/array.h"
#include "lib/base/system.h"
#include "lib/base/text.h"

#define DEPTH_MAX 32

struct walk {
	manifest_visitor *visit;
	void *context;
	struct parse_error *error;
	size_t files;
};

/* It stops just past the size limit, so that the parser reports the excess. */
static int read_standard_input(char **text, size_t *size, struct parse_error *error)
{
	for (size_t count = 1; count && *size <= YAML_MAX_BYTES; *size += count) {
		char *end = array_reserve(text, *size, BUFSIZ + 1, 1);

		if (!end)
			return parse_fail(error, -ENOMEM, 0, "out of memory");
		count = fread(end, 1, BUFSIZ, stdin);
		end[count] = '\0';
	}
	return ferror(stdin) ? parse_fail(error, -EIO, 0, "cannot be read") : 0;
}

static int visit_file(struct walk *walk, const char *path)
{
	bool piped = strcmp(path, "-") == 0;
	const char *name = piped ? "standard input" : path;
	AUTO(free) char *text = NULL;
	size_t size = 0;
	int err = piped ? read_standard_input(&text, &size, walk->error)
			: manifest_read_text(path, &text, &size, walk->error);

	walk->files++;
	if (!err)
		err = manifest_visit_text(name, text, size, walk->visit, walk->context,
					  walk->error);
	return err ? manifest_locate_error(walk->error, err, name) : 0;
}

static bool is_folder(const char *path)
{
	struct stat status;

	return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

static int is_visible(const struct dirent *entry)
{
	return entry->d_name[0] != '.';
}

static int visit_folder(struct walk *walk, const char *path, unsigned int depth)
{
	const char *slash = path_folder_length(path) == strlen(path) ? "" : "/";
	AUTO(free) struct dirent **names = NULL;
	int count, err = 0;

	if (depth > DEPTH_MAX) {
		parse_fail(walk->error, 0, 0, "too many folders deep: do links form a loop?");
		return manifest_locate_error(walk->error, -ELOOP, path);
	}
	count = scandir(path, &names, is_visible, alphasort);
	if (count < 0)
		return parse_fail(walk->error, -errno, 0, "%s: %s", path, strerror(errno));
	for (int i = 0; i < count; i++) {
		AUTO(free) struct dirent *entry = names[i];
		AUTO(free) char *child = text_printf("%s%s%s", path, slash, entry->d_name);

		if (err)
			continue;
		if (!child)
			err = parse_fail(walk->error, -ENOMEM, 0, "out of memory");
		else if (is_folder(child))
			err = visit_folder(walk, child, depth + 1);
		else if (manifest_is_named(entry->d_name))
			err = visit_file(walk, child);
	}
	return err;
}

int manifest_visit_path(const char *path, manifest_visitor *visit, void *context,
			struct parse_error *error)
{
	struct walk walk = { visit, context, error, .files = 0 };
	int err;

	if (strcmp(path, "-") == 0 || !is_folder(path))
		return visit_file(&walk, path);
	err = visit_folder(&walk, path, 0);
	if (!err && !walk.files)
		return parse_fail(error, -ENOENT, 0, "%s: no .yaml, .yml or .json file is in it",
				  path);
	return err;
}
