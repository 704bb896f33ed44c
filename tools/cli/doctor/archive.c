/* Writes the support archive, in the ustar format. */
#include <fcntl.h>
#include <string.h>

#include "tools/cli/doctor/report.h"

#define BLOCK_SIZE 512
#define NODE_NAME_KEPT 63

struct tar_header {
	char name[100], mode[8], uid[8], gid[8], size[12], mtime[12], checksum[8];
	char type, link[100], magic[6], version[2];
	char unused[247];
};
_Static_assert(sizeof(struct tar_header) == BLOCK_SIZE, "a header is one block");

static const char zeroes[2 * BLOCK_SIZE];

int archive_open(struct archive *archive, const struct cli *cli)
{
	time_t now = time(NULL);
	AUTO(close) int fd = -1;
	bool to_stdout;

	strftime(archive->default_path, sizeof(archive->default_path),
		 "weft-bundle-%Y%m%dT%H%M%SZ.tar.gz", gmtime_r(&now, &(struct tm){}));
	archive->path = cli->arg_count ? cli->args[0] : archive->default_path;
	to_stdout = strcmp(archive->path, "-") == 0;
	if (to_stdout && isatty(STDOUT_FILENO))
		return fail(-EINVAL, "the archive is binary: redirect standard output");
	fd = to_stdout ? dup(STDOUT_FILENO)
		       : open(archive->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (fd < 0)
		return fail_errno(-errno, "cannot create %s", archive->path);
	archive->file = gzdopen(fd, "wb");
	if (!archive->file)
		return fail(-ENOMEM, "out of memory");
	take_fd(&fd);
	return 0;
}

void archive_name_node(char name[ARCHIVE_NAME_SIZE], const char *node)
{
	size_t plain = strspn(node, "abcdefghijklmnopqrstuvwxyz0123456789.-");

	if (!node[plain] && plain <= NODE_NAME_KEPT)
		snprintf(name, ARCHIVE_NAME_SIZE, "nodes/%s.tar.gz", node);
	else
		snprintf(name, ARCHIVE_NAME_SIZE, "nodes/%.*s_%08x.tar.gz",
			 (int)(plain < NODE_NAME_KEPT ? plain : NODE_NAME_KEPT), node,
			 (unsigned int)crc32(0, (const Bytef *)node, (unsigned int)strlen(node)));
}

void archive_add(struct archive *archive, const char *name, const void *data, size_t size)
{
	struct tar_header header = { .mode = "0000600",
				     .uid = "0000000",
				     .gid = "0000000",
				     .type = '0',
				     .magic = "ustar",
				     .version = { '0', '0' } };
	unsigned int sum = 0;

	snprintf(header.name, sizeof(header.name), "weft-bundle/%s", name);
	snprintf(header.size, sizeof(header.size), "%011o", (unsigned int)size);
	snprintf(header.mtime, sizeof(header.mtime), "%011o", (unsigned int)time(NULL));
	memset(header.checksum, ' ', sizeof(header.checksum));
	for (size_t i = 0; i < sizeof(header); i++)
		sum += ((const unsigned char *)&header)[i];
	snprintf(header.checksum, sizeof(header.checksum), "%06o", sum & 0777777);

	gzwrite(archive->file, &header, sizeof(header));
	gzwrite(archive->file, data, (unsigned int)size);
	gzwrite(archive->file, zeroes, (unsigned int)(-size % BLOCK_SIZE));
}

void archive_add_json(struct archive *archive, const char *name, const cJSON *json)
{
	AUTO(free) char *text = cJSON_Print(json);
	const char *content = text ?: "out of memory";

	archive_add(archive, name, content, strlen(content));
}

int archive_close(struct archive *archive)
{
	gzwrite(archive->file, zeroes, sizeof(zeroes));
	if (gzclose(take(archive->file)) != Z_OK)
		return fail_errno(-(errno ?: EIO), "cannot write %s", archive->path);
	if (strcmp(archive->path, "-") != 0)
		cli_print_line("%s", archive->path);
	return 0;
}
