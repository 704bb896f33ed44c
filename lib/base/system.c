#include "lib/base/system.h"

#include <errno.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "lib/base/file.h"
#include "lib/base/text.h"

#define ROOTS_MAX (16 << 20)
/* macOS says that there is no hard limit, and then refuses more than this. */
#define MACOS_FILES_MAX 10240

void system_prepare_command(void)
{
	struct rlimit files;

	if (getrlimit(RLIMIT_NOFILE, &files))
		return;
	files.rlim_cur = files.rlim_max == RLIM_INFINITY ? MAX(files.rlim_cur, MACOS_FILES_MAX)
							 : files.rlim_max;
	setrlimit(RLIMIT_NOFILE, &files);
}

bool system_terminal_has_colour(void)
{
	const char *terminal = getenv("TERM");

	return isatty(STDOUT_FILENO) && terminal && strcmp(terminal, "dumb") != 0;
}

char *system_home_file(const char *name)
{
	return text_printf("%s/%s", getenv("HOME") ?: "", name);
}

int system_read_roots(char **out)
{
	static const char *const bundles[] = {
		"/etc/ssl/certs/ca-certificates.crt", /* Debian, Arch */
		"/etc/pki/tls/certs/ca-bundle.crt",   /* Fedora, Azure Linux */
		"/etc/ssl/ca-bundle.pem",	      /* SUSE */
		"/etc/ssl/cert.pem",		      /* macOS, Alpine */
	};
	int err = -ENOENT;

	for (size_t i = 0; err == -ENOENT && i < ARRAY_SIZE(bundles); i++)
		err = file_read(bundles[i], ROOTS_MAX, out, NULL);
	return err;
}
