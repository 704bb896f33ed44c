/* Hashes of content, never of pointers, from which ids are made that survive a restart. */
#pragma once

#include <stdint.h>

#define DIGEST_START 0x7765667400000001ULL

static inline uint64_t digest_number(uint64_t digest, uint64_t number)
{
	digest = (digest ^ number) * 0x9e3779b97f4a7c15ULL;
	digest = (digest ^ digest >> 32) * 0xd6e8feb86659fd93ULL;
	return (digest ^ digest >> 29) + 1;
}

static inline uint64_t digest_text(uint64_t digest, const char *text)
{
	for (; *text; text++)
		digest = digest_number(digest, (unsigned char)*text);
	return digest_number(digest, 0);
}
