#include "lib/kube/manifest/load.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "lib/kube/manifest/manifest.h"
#include "lib/config/yaml.h"

static void auto_manifest_clear(struct manifest *manifest)
{
	manifest_clear(manifest);
}

/* It stops just past the size limit, so that the parser reports the excess. */
static int read_standard_input(char **text, size_t *size, struct parse_error *error)
{
	FILE *out = open_memstream(text, size);
	char buffer[BUFSIZ];
	size_t total = 0;
	size_t count;

	if (!out)
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	while (total <= YAML_MAX_BYTES && (count = fread(buffer, 1, sizeof(buffer), stdin)) > 0)
		total += fwrite(buffer, 1, count, out);
	if (ferror(out) | fclose(out) | ferror(stdin))
		return parse_fail(error, -EIO, 0, "cannot be read");
	return 0;
}

static int add_file(struct manifest *manifest, const char *path, struct parse_error *error)
{
	bool piped = strcmp(path, "-") == 0;
	AUTO(free) char *text = NULL;
	size_t size = 0;
	int err = piped ? read_standard_input(&text, &size, error)
			: manifest_read_text(path, &text, &size, error);

	if (!err)
		err = manifest_parse(manifest, text, size, error);
	return err ? manifest_locate_error(error, err, piped ? "standard input" : path) : 0;
}

static int add_path(struct manifest *manifest, const char *path, struct parse_error *error)
{
	AUTO(free) struct dirent **names = NULL;
	int count = strcmp(path, "-") == 0 ? -ENOTDIR : manifest_list_folder(path, &names);
	int err = 0;

	if (count == -ENOTDIR)
		return add_file(manifest, path, error);
	if (count < 0)
		return parse_fail(error, count, 0, "%s: %s", path, strerror(-count));
	for (int i = 0; i < count; i++) {
		char file[PATH_MAX];

		snprintf(file, sizeof(file), "%s/%s", path, names[i]->d_name);
		if (!err)
			err = add_file(manifest, file, error);
		free(names[i]);
	}
	return err;
}

int store_load_paths(struct store *store, const char *const *paths, size_t count,
		     struct parse_error *error)
{
	AUTO(manifest_clear) struct manifest workloads = {};
	AUTO(manifest_clear) struct manifest manifest = { .workloads = &workloads };
	const struct manifest *all[] = { &workloads, &manifest };
	int err = 0;

	for (size_t i = 0; !err && i < count; i++)
		err = add_path(&manifest, paths[i], error);
	if (!err && manifest_apply(store, all, ARRAY_SIZE(all)) < 0)
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	return err;
}

int store_load_text(struct store *store, const char *text, struct parse_error *error)
{
	AUTO(manifest_clear) struct manifest manifest = {};
	int err = manifest_parse(&manifest, text, strlen(text), error);

	for (size_t i = 0; !err && i < manifest.count; i++) {
		if (store_put(store, manifest.objects[i]))
			err = parse_fail(error, -ENOMEM, 0, "out of memory");
	}
	store_flush(store);
	return err;
}
