/* A temporary folder that is the working directory of one test. */
#include "test/unit/scratch.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char folder[32];
static int home = -1;

int scratch_enter(void **state)
{
	snprintf(folder, sizeof(folder), "/tmp/weft-test-XXXXXX");
	home = open(".", O_PATH | O_CLOEXEC);
	return !mkdtemp(folder) || chdir(folder);
}

static int remove_one(const char *path, const struct stat *status, int type, struct FTW *walk)
{
	return remove(path);
}

int scratch_leave(void **state)
{
	return fchdir(home) || close(home) || nftw(folder, remove_one, 8, FTW_DEPTH | FTW_PHYS);
}

void scratch_write(const char *path, const char *text)
{
	FILE *file = fopen(path, "we");

	if (!file || fputs(text, file) < 0 || fclose(file))
		abort();
}
