/* What the fuzz targets share. */
#include "test/fuzz/fuzz.h"

#include <stdio.h>
#include <sys/mman.h>

#include "lib/base/json.h"

char *fuzz_text(const uint8_t *data, size_t size)
{
	return strndup((const char *)data, size);
}

const char *fuzz_file(const uint8_t *data, size_t size)
{
	static char path[32];
	static int fd = -1;

	if (fd < 0)
		fd = memfd_create("input", MFD_CLOEXEC);
	if (ftruncate(fd, 0) || pwrite(fd, data, size, 0) != (ssize_t)size)
		abort();
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	return path;
}

cJSON *fuzz_json(const uint8_t *data, size_t size)
{
	cJSON *json = NULL;

	json_parse(&json, (const char *)data, size, NULL);
	return json;
}

void fuzz_check_printable(const char *text)
{
	for (; *text; text++)
		assert((unsigned char)*text >= ' ' && *text != 0x7f);
}
