#include "input_cache.h"

#include "pool.h"

/* Where one tensor ends and the next begins, tiles need both factors of each. */
#define INPUTS_AT_ONCE 4

static rs_rect whole_rect(const rs_input *input) {
    const rs_param *param = rs_input_param(input);
    return rs_shape_rect(rs_slot_shape(param, input->slot));
}

/* Its bytes if it may be cached, or else 0. A derived one is not, so that no thread waits for room
 * while it fills another place. */
static uint64_t cached_bytes(const rs_input *input) {
    if (!input->is_shared || rs_derivation_of(input->metadata, input->param, input->slot))
        return 0;
    return rs_rect_area(whole_rect(input)) * rs_dtype_size(rs_input_dtype(input));
}

static uint64_t largest_input(const rs_derivation *derivation, uint64_t most_bytes) {
    uint64_t largest = 0;
    for (size_t i = 0; derivation && i < derivation->input_count; i++) {
        const rs_input *input = &derivation->inputs[i];
        const rs_derivation *inner = rs_derivation_of(input->metadata, input->param, input->slot);
        uint64_t bytes = inner ? largest_input(inner, most_bytes) : cached_bytes(input);
        largest = bytes <= most_bytes ? rs_max(largest, bytes) : largest;
    }
    return largest;
}

uint64_t rs_input_cache_room(const rs_metadata *source, uint64_t memory) {
    uint64_t most = memory / 3;
    uint64_t largest = 0;
    if (!source || source->checkpoints.count == 0)
        return 0;
    RS_EACH (param, source->model.params)
        for (int slot = RS_WEIGHT; slot <= RS_MASTER; slot++)
            largest = rs_max(largest, largest_input(param->slots[slot].derived, most / 2));
    return rs_min(INPUTS_AT_ONCE * largest, most);
}

static void free_cache(void *resource) {
    rs_input_cache *cache = resource;
    for (size_t i = 0; i < RS_CACHED_INPUTS; i++)
        rs_arena_free(&cache->items[i].arena);
    pthread_cond_destroy(&cache->changed);
    pthread_mutex_destroy(&cache->lock);
}

rs_status rs_input_cache_new(rs_input_cache **out, uint64_t room, rs_arena *arena, rs_error *err) {
    RS_NEW(*out, 1, arena, err);
    (*out)->room = room;
    pthread_mutex_init(&(*out)->lock, NULL);
    pthread_cond_init(&(*out)->changed, NULL);
    return rs_arena_defer(arena, free_cache, *out, err);
}

/* ---- Places. The caller holds the lock. ---- */

static void vacate(rs_input_cache *cache, rs_cached_input *place) {
    cache->used -= cached_bytes(&place->input);
    rs_arena_free(&place->arena);
    *place = (rs_cached_input){0};
}

/* The input's place, once it is loaded; or a new one for it, which the caller must fill. */
static rs_cached_input *take_place(rs_input_cache *cache, const rs_input *input) {
    for (;;) {
        rs_cached_input *own = NULL;
        rs_cached_input *vacant = NULL;
        rs_cached_input *oldest = NULL;
        for (rs_cached_input *p = cache->items; p < cache->items + RS_CACHED_INPUTS; p++) {
            if (!p->input.metadata)
                vacant = p;
            else if (p->input.metadata == input->metadata && p->input.param == input->param &&
                     p->input.slot == input->slot)
                own = p;
            else if (p->users == 0 && (!oldest || p->last_use < oldest->last_use))
                oldest = p;
        }
        if (own && own->values.data)
            return own;
        if (!own && vacant && cache->used + cached_bytes(input) <= cache->room) {
            cache->used += cached_bytes(input);
            vacant->input = *input;
            return vacant;
        }
        if (!own && oldest)
            vacate(cache, oldest);
        else
            pthread_cond_wait(&cache->changed, &cache->lock);
    }
}

/* ---- Loading. ---- */

static rs_status load_from_source(const rs_input *input, rs_rect rect, const rs_matrix *values,
                                  rs_thread *thread, rs_error *err) {
    rs_tile_part part = {
        .param = input->param, .slot = input->slot, .rect = rect, .values = *values};
    bool was_rereading = thread->is_rereading;
    thread->is_rereading |= input->is_reread;
    thread->depth++;
    rs_status status =
        rs_tile_load(input->metadata, &(rs_tile){.items = &part, .count = 1}, thread, err);
    thread->depth--;
    thread->is_rereading = was_rereading;
    return status;
}

/* A mapping goes back to the system at once, where malloc would keep it for this one thread. */
static rs_status load_whole(rs_matrix *out, const rs_input *input, rs_thread *thread,
                            rs_arena *arena, rs_error *err) {
    rs_rect rect = whole_rect(input);
    char *bytes;
    RS_TRY(rs_map_buffer(&bytes, cached_bytes(input), arena, err));
    *out = rs_dense(bytes, rs_input_dtype(input), rect.rows, rect.cols);
    return load_from_source(input, rect, out, thread, err);
}

rs_status rs_input_load(const rs_input *input, rs_rect rect, const rs_matrix *values,
                        rs_thread *thread, rs_error *err) {
    rs_input_cache *cache = thread->input_cache;
    uint64_t bytes = cached_bytes(input);
    if (bytes == 0 || bytes > cache->room / 2 || values->dtype != rs_input_dtype(input))
        return load_from_source(input, rect, values, thread, err);
    pthread_mutex_lock(&cache->lock);
    rs_cached_input *place = take_place(cache, input);
    rs_matrix all = place->values;
    place->users++;
    pthread_mutex_unlock(&cache->lock);

    rs_status status = all.data ? RS_OK : load_whole(&all, input, thread, &place->arena, err);
    if (status == RS_OK) {
        rs_matrix wanted = rs_part_of(&all, whole_rect(input), rect);
        rs_matrix_copy(values, &wanted);
    }

    pthread_mutex_lock(&cache->lock);
    place->values = all;
    place->users--;
    place->last_use = ++cache->clock;
    if (status != RS_OK)
        vacate(cache, place);
    pthread_cond_broadcast(&cache->changed);
    pthread_mutex_unlock(&cache->lock);
    return status;
}
