#include "tools/node/supervise/queue.h"

#include <errno.h>
#include <fcntl.h>

#include "lib/base/file.h"
#include "lib/base/util.h"
#include "lib/linux/node_record.h"
#include "tools/node/files.h"

#define TURN_BYTE 0
#define FIRST_PLACE 1
#define SETTLE_MS 3000

static int lock_byte(const struct queue *queue, off_t offset, short type)
{
	struct flock lock = { .l_type = type, .l_start = offset, .l_len = 1 };

	if (fcntl(queue->fd, F_OFD_SETLK, &lock))
		return -errno;
	(void)fcntl(queue->first_fd, F_OFD_SETLK, &lock);
	return 0;
}

/* A length of 0 reaches to the end. */
static bool is_locked(int fd, off_t start, off_t length)
{
	struct flock lock = { .l_type = F_WRLCK, .l_start = start, .l_len = length };

	return !fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

static bool others_hold(const struct queue *queue, off_t start, off_t length)
{
	return is_locked(queue->fd, start, length) || is_locked(queue->first_fd, start, length);
}

/*
 * Returns a descriptor. Until the maps migrate, the file also has the name that releases of maps
 * format 1 lock. After that a folder has that name, which makes those releases fail.
 */
static int open_lock(const char *run_dir)
{
	const char *first_path = path_join(run_dir, SUPERVISORS_LOCK_FORMAT_1);
	const char *path = path_join(run_dir, SUPERVISORS_LOCK);
	AUTO(close) int first = -1;
	int fd, err = file_make_dirs(run_dir, 0700);

	if (err)
		return err;
	first = open(first_path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	if (first < 0 && errno != EISDIR)
		return -errno;
	if (first >= 0 && linkat(AT_FDCWD, first_path, AT_FDCWD, path, AT_SYMLINK_FOLLOW) &&
	    errno != EEXIST)
		return -errno;
	fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	return fd < 0 ? -errno : fd;
}

int queue_open(struct queue *queue, const char *run_dir)
{
	int fd = open_lock(run_dir);

	*queue = (struct queue){ .run_dir = run_dir, .fd = fd, .first_fd = fd };
	return fd < 0 ? fd : 0;
}

int queue_join(struct queue *queue)
{
	queue->place = (off_t)clock_ns(CLOCK_BOOTTIME);
	return lock_byte(queue, queue->place, F_WRLCK);
}

void queue_leave(struct queue *queue)
{
	queue_end_turn(queue);
	lock_byte(queue, queue->place, F_UNLCK);
	queue->place = 0;
}

bool queue_has_older(const struct queue *queue)
{
	return others_hold(queue, FIRST_PLACE, queue->place ? queue->place - FIRST_PLACE : 0);
}

bool queue_has_newer(const struct queue *queue)
{
	return others_hold(queue, queue->place + 1, 0);
}

bool queue_take_turn(struct queue *queue)
{
	queue->has_turn = monotonic_ms() >= queue->settled_ms && !queue_has_newer(queue) &&
			  !others_hold(queue, TURN_BYTE, 1) &&
			  !lock_byte(queue, TURN_BYTE, F_WRLCK);
	return queue->has_turn;
}

void queue_end_turn(struct queue *queue)
{
	lock_byte(queue, TURN_BYTE, F_UNLCK);
	queue->has_turn = false;
}

void queue_repair(struct queue *queue)
{
	int fd;

	if (file_is_at(queue->fd, path_join(queue->run_dir, SUPERVISORS_LOCK)))
		return;
	fd = open_lock(queue->run_dir);
	if (fd < 0)
		return;
	if (queue->fd != queue->first_fd)
		close(queue->fd);
	queue->fd = fd;
	queue->settled_ms = monotonic_ms() + SETTLE_MS;
	if (queue->place)
		lock_byte(queue, queue->place, F_WRLCK);
	if (queue->has_turn)
		lock_byte(queue, TURN_BYTE, F_WRLCK);
}
