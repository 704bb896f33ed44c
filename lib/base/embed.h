/* Files that the assembler puts into the program. */
#pragma once

#if defined(__APPLE__)
#define EMBED_SECTION "__TEXT,__const"
#elif defined(_WIN32)
#define EMBED_SECTION ".rdata,\"dr\""
#else
#define EMBED_SECTION ".rodata"
#endif

/*
 * Declares `name` as a string with the file's content. The compiler's dependency files miss the
 * file, so list it, and the source that embeds it, in the Makefile.
 */
#define EMBED(name, path)                                                     \
	__asm__(".pushsection " EMBED_SECTION "\n" #name ":\n.incbin \"" path \
		"\"\n.byte 0\n.popsection");                                  \
	extern const char name[] __asm__(#name) __attribute__((visibility("hidden")))
