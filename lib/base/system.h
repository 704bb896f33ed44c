/*
 * What differs between Unix and Windows and cannot be hidden behind a POSIX name. The functions
 * for Windows are in tools/portable/windows.
 */
#pragma once

#include <stdbool.h>
#include <string.h>

#ifdef _WIN32
#define PATH_SEPARATORS "/\\:"
#define PATH_LIST_SEPARATOR ";"
#else
#define PATH_SEPARATORS "/"
#define PATH_LIST_SEPARATOR ":"
#endif

/* The start of a command that shows a URL in the user's browser, and does not wait for it. */
#if defined(_WIN32)
#define BROWSER_COMMAND "rundll32", "url.dll,FileProtocolHandler"
#elif defined(__APPLE__)
#define BROWSER_COMMAND "open"
#else
#define BROWSER_COMMAND \
	"sh", "-c",     \
		"[ \"$DISPLAY$WAYLAND_DISPLAY\" ] && exec >/dev/null 2>&1 && { xdg-open \"$0\" & }"
#endif

/* The length of all but the last name, with the separator. 0 if the path is only a name. */
static inline size_t path_folder_length(const char *path)
{
	size_t length = strlen(path);

	while (length && !strchr(PATH_SEPARATORS, path[length - 1]))
		length--;
	return length;
}

/* Whether it starts with a separator, or on Windows with a drive. */
static inline bool path_is_absolute(const char *path)
{
	size_t first = strcspn(path, PATH_SEPARATORS);

	return path[first] && (first == 0 || path[first] == ':');
}

/* Readies a command's process to print, and to hold a connection to every node. */
void system_prepare_command(void);

/* Whether standard output is a terminal that knows ANSI's colours. */
bool system_terminal_has_colour(void);

/* The path of a file in the user's home, which the caller frees. NULL without memory. */
char *system_home_file(const char *name);

/* The certificate authorities that the system trusts, as PEM text that the caller frees. */
int system_read_roots(char **out);
