/* lib/base/system.h for Windows. The manifest makes UTF-8 the encoding of every char string. */
#include "lib/base/system.h"

#include <ctype.h>
#include <wincrypt.h>

#include "lib/base/array.h"
#include "lib/base/text.h"
#include "lib/http/unix_client.h"

static UINT console_code_page;

static void restore_code_page(void)
{
	fflush(stdout);
	SetConsoleOutputCP(console_code_page);
}

void system_prepare_command(void)
{
	HANDLE output = GetStdHandle(STD_OUTPUT_HANDLE);
	WSADATA sockets;
	DWORD mode;

	WSAStartup(MAKEWORD(2, 2), &sockets);

	/* Text mode would change line ends, and stop reading at a Ctrl-Z. */
	_set_fmode(_O_BINARY);
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		if (!isatty(fd))
			_setmode(fd, _O_BINARY);

	/* PowerShell also decodes a pipe by this code page. The console outlives the process. */
	console_code_page = GetConsoleOutputCP();
	if (console_code_page && SetConsoleOutputCP(CP_UTF8))
		atexit(restore_code_page);
	if (GetConsoleMode(output, &mode))
		SetConsoleMode(output, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
}

bool system_terminal_has_colour(void)
{
	DWORD mode;

	return GetConsoleMode(GetStdHandle(STD_OUTPUT_HANDLE), &mode) &&
	       mode & ENABLE_VIRTUAL_TERMINAL_PROCESSING;
}

/* As kubectl does, this takes the first of three folders that has the file. */
char *system_home_file(const char *name)
{
	static const char *const homes[][2] = { { "HOME" },
						{ "HOMEDRIVE", "HOMEPATH" },
						{ "USERPROFILE" } };
	char *path = NULL;

	for (size_t i = 0; i < ARRAY_SIZE(homes); i++) {
		const char *start = getenv(homes[i][0]);
		const char *rest = homes[i][1] ? getenv(homes[i][1]) : "";

		if (!start || !rest)
			continue;
		free(path);
		path = text_printf("%s%s/%s", start, rest, name);
		if (!path || access(path, F_OK) == 0)
			return path;
	}
	return path ?: strdup(name);
}

int system_read_roots(char **out)
{
	const DWORD form = CRYPT_STRING_BASE64HEADER | CRYPT_STRING_NOCR;
	HCERTSTORE store = CertOpenSystemStoreA(0, "ROOT");
	const CERT_CONTEXT *root = NULL;
	AUTO(free) char *text = NULL;
	size_t used = 0;

	if (!store)
		return -ENOENT;
	while ((root = CertEnumCertificatesInStore(store, root))) {
		/* Base64 with its line ends is under twice as long, and the markers are short. */
		DWORD size = 2 * root->cbCertEncoded + 128;
		char *end = array_reserve(&text, used, size, 1);

		if (end && CryptBinaryToStringA(root->pbCertEncoded, root->cbCertEncoded, form, end,
						&size))
			used += strlen(end);
	}
	CertCloseStore(store, 0);
	if (!used)
		return -ENOENT;
	text[used] = '\0';
	*out = take(text);
	return 0;
}

/* No agent runs on Windows, so this stands in for lib/http/unix_client.c. */
int http_call(const struct http_request *request, struct http_reply **out)
{
	return -ENOENT;
}
