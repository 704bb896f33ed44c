#include "tools/node/files.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/http/unix_client.h"

#define PROGRAM_SIZE_MAX (256 << 20)

DEFINE_AUTO(DIR *, closedir)

char *path_join_into(char out[PATH_MAX], const char *folder, const char *name)
{
	if (snprintf(out, PATH_MAX, "%s/%s", folder, name + (name[0] == '/')) >= PATH_MAX)
		out[0] = '\0';
	return out;
}

int install_file(const char *source, const char *folder, const char *name)
{
	const char *target = path_join(folder, name);
	AUTO(free) char *data = NULL;
	AUTO(free) char *old = NULL;
	size_t size, old_size;
	int err = file_read(source, PROGRAM_SIZE_MAX, &data, &size);

	if (err)
		return fail_errno(err, "cannot read %s", source);
	if (!file_read(target, PROGRAM_SIZE_MAX, &old, &old_size) && old_size == size &&
	    !memcmp(old, data, size) && !access(target, X_OK))
		return 0;

	err = file_make_dirs(folder, 0755);
	if (!err)
		err = file_write_atomic(target, data, size, 0755);
	return err ? fail_errno(err, "cannot install %s", target) : 0;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *position)
{
	if (!remove(path) || errno == ENOENT)
		return 0;
	return -fail_errno(-errno, "cannot remove %s", path);
}

int remove_tree(const char *path)
{
	int result = nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);

	if (result >= 0)
		return -result;
	return errno == ENOENT ? 0 : fail_errno(-errno, "cannot remove %s", path);
}

int remove_matching(const char *folder, const char *pattern, const char *keep)
{
	AUTO(closedir) DIR *dir = opendir(folder);
	const struct dirent *entry;
	int err = 0;

	if (!dir)
		return errno == ENOENT ? 0 : fail_errno(-errno, "cannot read %s", folder);
	while (!err && (entry = readdir(dir)))
		if (!fnmatch(pattern, entry->d_name, FNM_PERIOD) &&
		    (!keep || strcmp(entry->d_name, keep) != 0))
			err = remove_tree(path_join(folder, entry->d_name));
	return err;
}

bool folder_is_removed(const char *path)
{
	struct stat info;

	return stat(path, &info) == 0 && info.st_nlink == 0;
}

int sysctl_read(const char *name, long *out)
{
	int err = file_read_int(path_join("/proc/sys", name), out);

	return err ? fail_errno(err, "cannot read the sysctl %s", name) : 0;
}

int sysctl_write(const char *name, long value)
{
	char text[24];
	int err;

	snprintf(text, sizeof(text), "%ld\n", value);
	err = file_write_in_place(path_join("/proc/sys", name), text);
	return err ? fail_errno(err, "cannot set the sysctl %s", name) : 0;
}

bool agent_is_listening(const char *run_dir)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	AUTO(close) int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	snprintf(address.sun_path, sizeof(address.sun_path), "%s/%s", run_dir, SOCKET_NAME);
	return fd >= 0 &&
	       (!connect(fd, (struct sockaddr *)&address, sizeof(address)) || errno == EAGAIN);
}
