/* lib/base/process.h for Windows, which finds and starts a program as Go's os/exec does. */
#include "lib/base/process.h"

#include <event2/buffer.h>

#include "lib/base/system.h"
#include "lib/base/text.h"

#define POLL_MS 10

DEFINE_AUTO(struct evbuffer *, evbuffer_free)
DEFINE_AUTO(HANDLE, CloseHandle)

/* Returns the name with the first extension of PATHEXT that makes it a file, or NULL. */
static char *find_in_folder(const char *folder, const char *name)
{
	AUTO(free) char *extensions = strdup(getenv("PATHEXT") ?: ".COM;.EXE;.BAT;.CMD");
	const char *extension = strchr(name + path_folder_length(name), '.') ? "" : NULL;
	char *rest = extensions;

	while (extension || (extension = strsep(&rest, ";"))) {
		AUTO(free)
		char *path = text_printf("%s%s%s%s", folder, *folder ? "\\" : "", name, extension);

		if (path && !(GetFileAttributesA(path) & FILE_ATTRIBUTE_DIRECTORY))
			return take(path);
		extension = NULL;
	}
	return NULL;
}

/* Windows' own search would start in the current folder, where anyone may have left a program. */
static char *find_program(const char *name)
{
	AUTO(free) char *folders = strdup(getenv("PATH") ?: "");
	char *rest = folders, *path = NULL;

	if (path_folder_length(name))
		return find_in_folder("", name);
	while (rest && !path) {
		char *folder = strsep(&rest, ";");

		folder += *folder == '"';
		folder[strcspn(folder, "\"")] = '\0';
		if (path_is_absolute(folder))
			path = find_in_folder(folder, name);
	}
	return path;
}

/* A program splits its own command line. Backslashes are special only before a quote. */
static void add_argument(struct evbuffer *line, const char *text)
{
	bool quoted = !*text || strpbrk(text, " \t\r\n\"&|<>^()");
	size_t backslashes = 0;

	evbuffer_add_printf(line, "%s%s", evbuffer_get_length(line) ? " " : "", quoted ? "\"" : "");
	for (; *text; text++) {
		for (size_t i = 0; *text == '"' && i <= backslashes; i++)
			evbuffer_add(line, "\\", 1);
		backslashes = *text == '\\' ? backslashes + 1 : 0;
		evbuffer_add(line, text, 1);
	}
	while (quoted && backslashes--)
		evbuffer_add(line, "\\", 1);
	evbuffer_add(line, "\"", quoted);
}

/* Names differ in more than case. Of two variables with one name, the later counts. */
static void add_variable(struct evbuffer *block, const char *variable, char *const *later)
{
	for (; *later; later++)
		if (strncasecmp(variable, *later, strcspn(*later, "=") + 1) == 0)
			return;
	evbuffer_add(block, variable, strlen(variable) + 1);
}

/* Ends the text with a NUL, and returns it in UTF-16 for the caller to free. */
static wchar_t *widen(struct evbuffer *text)
{
	int size = (int)evbuffer_get_length(text) + 1;
	wchar_t *wide = evbuffer_add(text, "", 1) ? NULL : calloc(size, sizeof(*wide));

	if (wide)
		MultiByteToWideChar(CP_ACP, 0, (char *)evbuffer_pullup(text, -1), size, wide, size);
	return wide;
}

static HANDLE inheritable(DWORD standard_handle)
{
	HANDLE self = GetCurrentProcess(), copy = NULL;

	DuplicateHandle(self, GetStdHandle(standard_handle), self, &copy, 0, TRUE,
			DUPLICATE_SAME_ACCESS);
	return copy;
}

static int start(const struct process *process, char *program, HANDLE output, HANDLE *child)
{
	SECURITY_ATTRIBUTES inherit = { .nLength = sizeof(inherit), .bInheritHandle = TRUE };
	AUTO(evbuffer_free) struct evbuffer *line = evbuffer_new();
	AUTO(evbuffer_free) struct evbuffer *block = evbuffer_new();
	AUTO(CloseHandle) HANDLE errors = inheritable(STD_ERROR_HANDLE);
	AUTO(CloseHandle)
	HANDLE input = process->interactive ? inheritable(STD_INPUT_HANDLE)
					    : CreateFileA("NUL", GENERIC_READ,
							  FILE_SHARE_READ | FILE_SHARE_WRITE,
							  &inherit, OPEN_EXISTING, 0, NULL);
	STARTUPINFOW startup = { .cb = sizeof(startup),
				 .dwFlags = STARTF_USESTDHANDLES,
				 .hStdInput = input,
				 .hStdOutput = output,
				 .hStdError = errors };
	AUTO(free) wchar_t *wide_line = NULL;
	AUTO(free) wchar_t *wide_block = NULL;
	PROCESS_INFORMATION started;

	if (!line || !block)
		return -ENOMEM;
	/* cmd, which runs a batch file, would take a slash for the start of an option. */
	for (char *slash = program; (slash = strchr(slash, '/'));)
		*slash = '\\';
	add_argument(line, program);
	for (char *const *argument = process->arguments + 1; *argument; argument++)
		add_argument(line, *argument);
	for (char *const *variable = _environ; *variable; variable++)
		add_variable(block, *variable, process->variables);
	for (char *const *variable = process->variables; *variable; variable++)
		add_variable(block, *variable, variable + 1);
	wide_line = widen(line);
	wide_block = widen(block);
	if (!wide_line || !wide_block)
		return -ENOMEM;

	if (!CreateProcessW(NULL, wide_line, NULL, NULL, TRUE, CREATE_UNICODE_ENVIRONMENT,
			    wide_block, NULL, &startup, &started))
		return GetLastError() == ERROR_ACCESS_DENIED ? -EACCES : -ENOEXEC;
	CloseHandle(started.hThread);
	*child = started.hProcess;
	return 0;
}

/* A read of an anonymous pipe cannot time out, so this looks before it reads. */
static int read_output(HANDLE pipe, HANDLE child, struct process *process)
{
	uint64_t deadline = monotonic_ms() + process->timeout_ms;

	while (monotonic_ms() < deadline) {
		/* A browser that the program has opened may hold the pipe long after its end. */
		bool ended = WaitForSingleObject(child, 0) == WAIT_OBJECT_0;
		DWORD waiting = 0, count;

		if (!PeekNamedPipe(pipe, NULL, 0, NULL, &waiting, NULL) || !waiting) {
			if (ended)
				return 0;
			Sleep(POLL_MS);
			continue;
		}
		if (waiting >= process->output_max - process->output_size)
			return -EMSGSIZE;
		if (!ReadFile(pipe, process->output + process->output_size, waiting, &count, NULL))
			return -EIO;
		process->output_size += count;
	}
	return -ETIMEDOUT;
}

int process_run(struct process *process)
{
	AUTO(free) char *program = find_program(process->arguments[0]);
	AUTO(CloseHandle) HANDLE read_end = NULL;
	AUTO(CloseHandle) HANDLE write_end = NULL;
	AUTO(CloseHandle) HANDLE child = NULL;
	DWORD status;
	int err;

	if (!program)
		return -ENOENT;
	if (!CreatePipe(&read_end, &write_end, NULL, 0) ||
	    !SetHandleInformation(write_end, HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT))
		return -EMFILE;
	err = start(process, program, write_end, &child);
	if (err)
		return err;
	err = read_output(read_end, child, process);
	if (err) {
		TerminateProcess(child, 1);
		return err;
	}
	if (!GetExitCodeProcess(child, &status))
		return -EIO;
	process->exit_status = (int)status;
	return 0;
}
