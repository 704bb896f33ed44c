/* The functions of posix.h that call Windows. */
#include <bcrypt.h>

#include "lib/base/array.h"
#include "lib/base/util.h"

#define NAME_ATTEMPTS 100

int getentropy(void *buffer, size_t size)
{
	return BCryptGenRandom(NULL, buffer, size, BCRYPT_USE_SYSTEM_PREFERRED_RNG) ? -1 : 0;
}

int posix_rename(const char *from, const char *to)
{
	if (MoveFileExA(from, to, MOVEFILE_REPLACE_EXISTING))
		return 0;
	errno = GetLastError() == ERROR_ACCESS_DENIED ? EACCES : EIO;
	return -1;
}

int mkostemps(char *path, int suffix_length, int flags)
{
	char *letters = path + strlen(path) - suffix_length - strlen("XXXXXX");
	int fd = -1;

	errno = EEXIST;
	for (int attempt = 0; fd < 0 && errno == EEXIST && attempt < NAME_ATTEMPTS; attempt++) {
		for (size_t i = 0; i < strlen("XXXXXX"); i++)
			letters[i] = (char)('a' + arc4random_uniform(26));
		fd = open(path, O_RDWR | O_CREAT | O_EXCL | flags, 0600);
	}
	return fd;
}

int alphasort(const struct dirent **a, const struct dirent **b)
{
	return strcmp((*a)->d_name, (*b)->d_name);
}

DEFINE_AUTO(DIR *, closedir)

int scandir(const char *path, struct dirent ***out, int (*keep)(const struct dirent *),
	    int (*compare)(const struct dirent **, const struct dirent **))
{
	AUTO(closedir) DIR *folder = opendir(path);
	AUTO(free) struct dirent **entries = NULL;
	const struct dirent *entry;
	size_t count = 0;

	if (!folder)
		return -1;
	while ((entry = readdir(folder))) {
		struct dirent *copy;

		if (keep && !keep(entry))
			continue;
		copy = malloc(sizeof(*copy));
		if (!copy || !array_push(entries, count, copy)) {
			free(copy);
			while (count)
				free(entries[--count]);
			errno = ENOMEM;
			return -1;
		}
		*copy = *entry;
	}
	array_sort(entries, count, (int (*)(const void *, const void *))compare);
	*out = take(entries);
	return (int)count;
}

int posix_isatty(int fd)
{
	DWORD mode;

	return GetConsoleMode((HANDLE)_get_osfhandle(fd), &mode) != 0;
}

int ioctl(int fd, int request, struct winsize *size)
{
	CONSOLE_SCREEN_BUFFER_INFO screen;

	if (!GetConsoleScreenBufferInfo((HANDLE)_get_osfhandle(fd), &screen)) {
		errno = ENOTTY;
		return -1;
	}
	size->ws_row = screen.srWindow.Bottom - screen.srWindow.Top + 1;
	size->ws_col = screen.srWindow.Right - screen.srWindow.Left + 1;
	return 0;
}

/* Only the low 32 bits of a handle are significant, so a socket fits an int. */
int posix_socket_result(intptr_t result)
{
	if (result >= 0)
		return (int)result;
	switch (WSAGetLastError()) {
	case WSAEACCES:
		errno = EACCES;
		break;
	case WSAEADDRINUSE:
		errno = EADDRINUSE;
		break;
	case WSAEADDRNOTAVAIL:
		errno = EADDRNOTAVAIL;
		break;
	case WSAEAFNOSUPPORT:
		errno = EAFNOSUPPORT;
		break;
	default:
		errno = EIO;
	}
	return -1;
}
