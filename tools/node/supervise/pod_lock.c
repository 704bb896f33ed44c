#include "tools/node/supervise/pod_lock.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>

#include "lib/base/log.h"
#include "lib/base/util.h"
#include "tools/node/files.h"

int pod_lock_open(const char *pod_dir, const char *name)
{
	const char *path = path_join(pod_dir, name);
	int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);

	return fd < 0 ? fail_errno(-errno, "cannot open %s", path) : fd;
}

bool pod_lock_is_held(const char *pod_dir, const char *name)
{
	AUTO(close)
	int fd = open(path_join(pod_dir, name), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);

	return fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) && errno == EWOULDBLOCK;
}
