/*
 * Runs in dom0, and reads and edits a domain's kernel. Xen's own library does the translation.
 * It answers each line of input with a number. All numbers are in hex.
 *
 *   r ADDRESS           reads a word
 *   t ADDRESS           gives the frame that the page tables name
 *   w ADDRESS WORD...   writes words
 *   a FLAGS             adds a spare page, far above the domain's RAM
 *   m ADDRESS           moves a page to a new machine frame, and drops the spare one
 */
#include <dlfcn.h>
#include <err.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define PAGE 4096
#define MAX_WORDS 64
#define SPARE_FRAME 0x80000

static void *xen;
static uint32_t domain;
static unsigned long (*translate)(void *, uint32_t, int, unsigned long long);
static char *(*map)(void *, uint32_t, int, int, unsigned long);
static int (*drop)(void *, uint32_t, unsigned long, unsigned, unsigned long *);
static int (*add)(void *, uint32_t, unsigned long, unsigned, unsigned, unsigned long *);

static void *function(void *library, const char *name)
{
	void *found = library ? dlsym(library, name) : NULL;

	if (!found)
		errx(1, "%s", dlerror());
	return found;
}

static volatile uint64_t *map_word(uint64_t address, int rights)
{
	unsigned long frame = translate(xen, domain, 0, address);
	char *page = frame ? map(xen, domain, PAGE, rights, frame) : NULL;

	if (!page)
		errx(1, "cannot map %#lx", address);
	return (uint64_t *)(page + address % PAGE);
}

static void unmap_word(volatile uint64_t *word)
{
	munmap((void *)((uintptr_t)word / PAGE * PAGE), PAGE);
}

static uint64_t read_word(uint64_t address)
{
	volatile uint64_t *word = map_word(address, PROT_READ);
	uint64_t value = *word;

	unmap_word(word);
	return value;
}

static void write_words(const uint64_t *pairs, int count)
{
	volatile uint64_t *words[MAX_WORDS];

	for (int i = 0; i < count; i++)
		words[i] = map_word(pairs[2 * i], PROT_READ | PROT_WRITE);
	for (int i = 0; i < count; i++)
		*words[i] = pairs[2 * i + 1];
	for (int i = 0; i < count; i++)
		unmap_word(words[i]);
}

/* While another program maps the old frame, the domain's size is the same before and after. */
static void move_page(uint64_t address)
{
	unsigned long frame = translate(xen, domain, 0, address), spare = SPARE_FRAME;
	volatile uint64_t *page = map_word(address / PAGE * PAGE, PROT_READ);
	char content[PAGE];

	memcpy(content, (void *)page, PAGE);
	unmap_word(page);
	if (drop(xen, domain, 1, 0, &spare) || drop(xen, domain, 1, 0, &frame) ||
	    add(xen, domain, 1, 0, 0, &frame))
		err(1, "cannot move %#lx", address);
	page = map_word(address / PAGE * PAGE, PROT_READ | PROT_WRITE);
	memcpy((void *)page, content, PAGE);
	unmap_word(page);
}

static uint64_t serve(const char *line)
{
	uint64_t numbers[2 * MAX_WORDS];
	unsigned long spare = SPARE_FRAME;
	char command = *line++;
	int count = 0, used;

	while (count < 2 * MAX_WORDS && sscanf(line, "%lx%n", &numbers[count], &used) == 1)
		line += used, count++;
	if (command == 'r' && count == 1)
		return read_word(numbers[0]);
	if (command == 't' && count == 1)
		return translate(xen, domain, 0, numbers[0]);
	if (command == 'w')
		write_words(numbers, count / 2);
	else if (command == 'm' && count == 1)
		move_page(numbers[0]);
	else if (command != 'a' || count != 1 || add(xen, domain, 1, 0, numbers[0], &spare))
		errx(1, "the command %c failed", command);
	return 0;
}

int main(int argc, char **argv)
{
	void *library, *(*open_xen)(void *, void *, unsigned);
	char line[4096];

	if (argc != 3)
		errx(2, "usage: poke LIBXENCTRL DOMAIN-ID");
	library = dlopen(argv[1], RTLD_NOW);
	open_xen = function(library, "xc_interface_open");
	translate = function(library, "xc_translate_foreign_address");
	map = function(library, "xc_map_foreign_range");
	drop = function(library, "xc_domain_decrease_reservation_exact");
	add = function(library, "xc_domain_populate_physmap_exact");
	domain = atoi(argv[2]);
	if (!(xen = open_xen(NULL, NULL, 0)))
		err(1, "xc_interface_open");
	while (fgets(line, sizeof(line), stdin))
		dprintf(1, "%lx\n", serve(line));
	return 0;
}
