/*
 * A model of the kernel's Service maps that can fill up or stop taking writes. After every write it
 * checks that each frontend's sets are whole. A test that links it has it in place of the real
 * ones.
 */
#pragma once

#include "agent/datapath/datapath.h"

#define ENTRIES_MAX 512

struct entry {
	_Alignas(8) uint8_t key[32];
	uint8_t value[32];
};

struct datapath {
	struct entry entries[TABLE_COUNT][ENTRIES_MAX];
	uint32_t count[TABLE_COUNT];
	uint32_t capacity[TABLE_COUNT];
	unsigned int writes;
	unsigned int dies_at; /* no write is taken from this one on; 0 for never */
	unsigned int generation;
	bool uncommitted; /* a frontend has changed */
	bool damaged;	  /* by the test, so sets need not be whole */
};
