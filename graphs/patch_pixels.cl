// Turns a tile's bytes, [y][x][channel], into a row for each patch, [channel][y][x]. A task is one pixel.
// `tile_width` points to the tile's width in pixels. A byte becomes byte * scale + offset, with those of its channel.
// `coordinates` has two ints for each patch: its row and its column, counted in patches.
// The kernel needs no constants from Python.
TASK void patch_pixels(int task, global const uchar *pixels, global const int *tile_width,
                       global const int *coordinates, int size, float red_scale, float green_scale, float blue_scale,
                       float red_offset, float green_offset, float blue_offset, global float *out, int stride) {
    const int patch = task / (size * size);
    const int pixel = task % (size * size);
    const int y = coordinates[2 * patch] * size + pixel / size;
    const int x = coordinates[2 * patch + 1] * size + pixel % size;
    global const uchar *rgb = pixels + 3 * ((size_t)y * *tile_width + x);
    out += (size_t)patch * stride + pixel;
    out[0] = fma((float)rgb[0], red_scale, red_offset);
    out[size * size] = fma((float)rgb[1], green_scale, green_offset);
    out[2 * size * size] = fma((float)rgb[2], blue_scale, blue_offset);
}
